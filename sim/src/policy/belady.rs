//! Keeps the files that are needed soonest: about the best that a cache can do without fetching ahead.

use std::collections::BTreeSet;

use foreread_predictor::{FileId, Placement, Time, Victims, disk_cost};

use super::{Cache, on_disk};
use crate::job::Job;

const NEVER: u32 = u32::MAX;

pub struct Belady<'a> {
    job: &'a Job,
    free: u64,
    /// For each open, the position of the node's next open of the same file.
    next_open: Vec<u32>,
    /// For each file, the position of its next open.
    next_use: Vec<u32>,
    is_held: Vec<bool>,
    held: BTreeSet<(u32, FileId)>,
}

impl<'a> Belady<'a> {
    pub fn new(job: &'a Job, node: u32, room: u64) -> Belady<'a> {
        let mut next_open = vec![NEVER; job.opens.len()];
        let mut next_use = vec![NEVER; job.sizes.len()];
        for position in job.positions_on(node).rev() {
            let file = job.opens[position as usize].file;
            next_open[position as usize] = std::mem::replace(&mut next_use[file.index()], position);
        }
        Belady {
            job,
            free: room,
            next_open,
            next_use,
            is_held: vec![false; job.sizes.len()],
            held: BTreeSet::new(),
        }
    }

    pub fn holds(&self, file: FileId) -> bool {
        self.is_held[file.index()]
    }

    /// Holds `file`, unless that would evict one that is needed sooner.
    pub fn admit(&mut self, file: FileId) -> Placement {
        let (cost, needed) = (disk_cost(self.job.size(file)), self.next_use[file.index()]);
        let mut later = self.held.iter().rev().take_while(|&&(next, _)| next > needed);
        let (mut free, mut evict) = (self.free, Victims::new());
        while free < cost {
            let Some(&(_, victim)) = later.next() else { return Placement::default() };
            free += disk_cost(self.job.size(victim));
            evict.push(victim);
        }
        for victim in &evict {
            self.held.pop_last();
            self.is_held[victim.index()] = false;
        }
        self.free = free - cost;
        self.held.insert((needed, file));
        self.is_held[file.index()] = true;
        on_disk(evict)
    }
}

impl Cache for Belady<'_> {
    fn opened(&mut self, position: u32, file: FileId) {
        let next = self.next_open[position as usize];
        let was = std::mem::replace(&mut self.next_use[file.index()], next);
        if self.holds(file) {
            self.held.remove(&(was, file));
            self.held.insert((next, file));
        }
    }

    fn place(&mut self, _: Time, file: FileId, _: u64) -> Placement {
        self.admit(file)
    }
}
