//! One epoch's order of a sublist that is still being learned.
//!
//! The index at each position is known, but the file only as far as the ties tell. So an open is placed by weighing
//! the indices that its row may have, and a position is fetched as its few likely files.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::Sequence;
use super::ties::Ties;
use crate::FileId;
use crate::order::sublist::{Lengths, Tie};

/// The latest opens that are kept until a chain of opens bears them out.
const RECENT: usize = 256;
/// Without pids, a reader's previous open is looked for this far back.
const HIDDEN_REACH: usize = 16;
/// The chances that an open follows its reader's last, begins a batch, or is a stray.
const FOLLOWS: f64 = 0.85;
const BEGINS_BATCH: f64 = 0.14;
const STRAY: f64 = 0.01;
/// An open makes a tie if its position is this sure.
const SURE: f64 = 0.95;

/// A sublist of a known list. The passes of all its epochs learn it together.
#[derive(Clone)]
pub struct Sublist {
    rows: Arc<Sequence>,
    ties: Arc<Mutex<Ties>>,
}

impl Sublist {
    pub fn new(rows: Arc<Sequence>, len: u32) -> Sublist {
        let ties = Ties::new(Lengths { indices: len, rows: rows.len() });
        Sublist { rows, ties: Arc::new(Mutex::new(ties)) }
    }

    fn ties(&self) -> MutexGuard<'_, Ties> {
        self.ties.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn rows(&self) -> &Arc<Sequence> {
        &self.rows
    }

    pub fn len(&self) -> u32 {
        self.ties().lengths.indices
    }

    pub fn add(&self, tie: Tie) {
        self.ties().add(tie);
    }

    /// The list as it is known by now, with a hole for each file that is in doubt.
    pub fn so_far(&self) -> Sequence {
        self.rows.pick(&self.ties().rows(0.6))
    }
}

struct Placed {
    thread: u32,
    position: u32,
    /// `None` if the position is in doubt.
    row: Option<u32>,
}

pub struct Partial {
    sublist: Sublist,
    /// By position.
    indices: Vec<u32>,
    /// By index.
    positions: Vec<u32>,
    /// The latest first.
    recent: VecDeque<Placed>,
    claimed: HashMap<u32, SmallVec<[FileId; 4]>>,
}

impl Partial {
    /// `indices` is a shuffle of the sublist's.
    pub fn new(sublist: Sublist, indices: Vec<u32>) -> Partial {
        let mut positions = vec![0; indices.len()];
        (0..).zip(&indices).for_each(|(position, &index)| positions[index as usize] = position);
        Partial { sublist, indices, positions, recent: VecDeque::new(), claimed: HashMap::new() }
    }

    pub fn len(&self) -> u32 {
        self.indices.len() as u32
    }

    pub fn is_like(&self, other: &Partial) -> bool {
        self.indices == other.indices
    }

    /// The position of a file whose index is known for sure.
    pub fn tied_position(&self, file: FileId) -> Option<u32> {
        let index = self.sublist.ties().index_of(self.sublist.rows.position(file)?)?;
        Some(self.positions[index as usize])
    }

    /// The likeliest position of an open. `start` is the chance that a batch which begins now does so at a position.
    pub fn place(
        &mut self,
        file: FileId,
        thread: u32,
        stride: u32,
        start: impl Fn(u32) -> f64,
    ) -> Option<u32> {
        let row = self.sublist.rows.position(file)?;
        let own = self.recent.iter().filter(|placed| placed.thread == thread);
        let next: SmallVec<[u32; HIDDEN_REACH]> = own
            .take(if thread == 0 { HIDDEN_REACH } else { 1 })
            .map(|placed| placed.position + stride)
            .collect();
        let prior = |position: u32| match position {
            _ if next.contains(&position) => FOLLOWS / next.len() as f64,
            _ => BEGINS_BATCH * start(position),
        };
        let position = |index: u32| self.positions[index as usize];
        let mut choices = self.sublist.ties().indices_of(row, |index| start(position(index)) > 0.0);
        choices.iter_mut().for_each(|(index, weight)| *weight *= prior(position(*index)));
        let total = choices.iter().map(|(_, weight)| weight).sum::<f64>()
            + STRAY / f64::from(self.sublist.rows.len());
        let (index, weight) = choices.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let position = position(index);
        self.recent.truncate(RECENT);
        self.recent.push_front(Placed { thread, position, row: (weight >= SURE * total).then_some(row) });
        Some(position)
    }

    /// A reader has been at `position`.
    pub fn confirm(&mut self, position: u32) {
        let placed = self.recent.iter().find(|placed| placed.position == position);
        if let Some(row) = placed.and_then(|placed| placed.row) {
            self.sublist.add(Tie { index: self.indices[position as usize], row });
        }
    }

    /// The files that have the chance `least` of being at `position`.
    pub fn likely(&self, position: u32, least: f64) -> SmallVec<[FileId; 4]> {
        let guess = self.sublist.ties().guess(self.indices[position as usize]);
        guess.likely(least).map(|row| self.sublist.rows.files()[row as usize]).collect()
    }

    pub fn claim(&mut self, position: u32, least: f64) -> &[FileId] {
        let files = self.likely(position, least);
        self.claimed.entry(position).insert(files).into_mut()
    }

    pub fn has_claimed(&self, position: u32, file: FileId) -> bool {
        self.claimed.get(&position).is_some_and(|files| files.contains(&file))
    }

    pub fn release(&mut self, position: u32) -> SmallVec<[FileId; 4]> {
        self.claimed.remove(&position).unwrap_or_default()
    }
}
