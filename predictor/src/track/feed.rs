//! An order that arrives in parts, a bounded way ahead of its readers, and may never end.
//!
//! A [`super::Pass`] has to find out how a whole order is dealt to ranks and workers. A feed is one loader's
//! own, and says how far apart its workers may be.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::FileId;
use crate::store::{Owner, Store};

/// Several times what a scout runs ahead. Past this, files are passed over.
const MAX_FILES: usize = 1 << 16;
/// Beyond the spread: room for samples that open no file after all.
const MIN_SLACK: u64 = 16;

struct Entry {
    /// `None` once it has been opened.
    file: Option<FileId>,
    is_claimed: bool,
}

#[derive(Default)]
pub struct Feed {
    entries: VecDeque<Entry>,
    /// The position of the first entry.
    first: u64,
    /// The unopened positions of each file, in ascending order.
    positions: HashMap<FileId, VecDeque<u64>>,
    /// One past the furthest open.
    frontier: u64,
    planned: u64,
    checked: u64,
    pub spread: u32,
    pub claims: u32,
}

impl Feed {
    pub fn extend(&mut self, files: &[FileId]) {
        for &file in files.iter().take(MAX_FILES - self.entries.len()) {
            let position = self.end();
            self.positions.entry(file).or_default().push_back(position);
            self.entries.push_back(Entry { file: Some(file), is_claimed: false });
        }
    }

    fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    pub fn frontier(&self) -> u64 {
        self.frontier
    }

    /// Files past the furthest open.
    pub fn remaining(&self) -> u64 {
        self.end() - self.frontier
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn contains(&self, file: FileId) -> bool {
        self.positions.contains_key(&file)
    }

    fn slack(&self) -> u64 {
        u64::from(self.spread) + MIN_SLACK
    }

    /// How far from the readers the file is due. `None` if they cannot be opening it now.
    pub fn distance(&self, file: FileId) -> Option<u64> {
        let distance = self.positions.get(&file)?.front()?.abs_diff(self.frontier);
        (distance <= self.slack()).then_some(distance)
    }

    /// Takes an open of the file where it is next due. True if the plan had claimed it.
    pub fn accept(&mut self, file: FileId, store: &mut Store) -> bool {
        let Some(&position) = self.positions.get(&file).and_then(VecDeque::front) else { return false };
        let was_claimed = self.retire(position, store);
        self.frontier = self.frontier.max(position + 1);
        let passed = self.frontier.saturating_sub(self.slack());
        while self.entries.front().is_some_and(|entry| entry.file.is_none() || self.first < passed) {
            self.retire(self.first, store);
            self.entries.pop_front();
            self.first += 1;
        }
        was_claimed
    }

    /// `position` must be its file's first unopened one, or opened already.
    fn retire(&mut self, position: u64, store: &mut Store) -> bool {
        let entry = &mut self.entries[(position - self.first) as usize];
        let Some(file) = entry.file.take() else { return false };
        if let Some(positions) = self.positions.get_mut(&file) {
            positions.pop_front();
            if positions.is_empty() {
                self.positions.remove(&file);
            }
        }
        let was_claimed = std::mem::take(&mut entry.is_claimed);
        if was_claimed {
            self.claims -= 1;
            store.release(file);
        }
        was_claimed
    }

    /// Gives up every claim. Planning starts again from the readers.
    pub fn release_all(&mut self, store: &mut Store) {
        for entry in self.entries.iter_mut().take(self.planned.saturating_sub(self.first) as usize) {
            if let Some(file) = entry.file.filter(|_| std::mem::take(&mut entry.is_claimed)) {
                store.release(file);
            }
        }
        (self.claims, self.planned, self.checked) = (0, 0, 0);
    }

    /// Claims the most urgent file, up to `reach` files past the furthest open.
    pub fn claim_next(&mut self, reach: u32, owner: Owner, store: &mut Store) -> Option<FileId> {
        let (index, file) = self.next_unopened(reach, |feed| &mut feed.planned)?;
        self.entries[index].is_claimed = true;
        self.claims += 1;
        store.claim(file, owner);
        Some(file)
    }

    /// Yields each unopened file once, as it comes within `horizon` files of the readers.
    pub fn next_due(&mut self, horizon: u32) -> Option<FileId> {
        self.next_unopened(horizon, |feed| &mut feed.checked).map(|(_, file)| file)
    }

    fn next_unopened(&mut self, reach: u32, cursor: fn(&mut Feed) -> &mut u64) -> Option<(usize, FileId)> {
        let (from, end) = (self.first.max(*cursor(self)), self.end().min(self.frontier + u64::from(reach)));
        (from..end).find_map(|position| {
            *cursor(self) = position + 1;
            let index = (position - self.first) as usize;
            Some((index, self.entries[index].file?))
        })
    }
}
