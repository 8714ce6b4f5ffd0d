//! A stream's epochs that no order explained, and what they tell of the next.
//!
//! The next may repeat one of them. Failing that, it likely reads the same files: so those are the dataset,
//! whatever else the lists hold, and the job's own list is made of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::dataset::Dataset;
use super::first_opens::FirstOpens;
use super::list::{List, Origin};
use crate::FileId;
use crate::archive::EPOCHS_KEPT;
use crate::index::FileList;
use crate::order::Recording;
use crate::stream::journal::Epoch;
use crate::track::Sequence;
use crate::world::World;

/// A shorter epoch is a look at a few samples.
pub const MIN_EPOCH: u64 = 8;
/// Training and validation, and one to spare.
const MAX_RECORDED: usize = 3;
/// Fewer opens may be among an earlier epoch's by chance.
const OPENS_TO_MATCH: usize = 12;
/// So many of the dataset's lists are also tried without the files that went unread.
const LISTS_TO_TRIM: usize = 2;
/// Two orders are compared by this many of the latest steps from one file to the next...
const STEPS_TO_COMPARE: usize = 48;
/// ...and only in a dataset of this many files, where a pool of threads cannot mix them all by chance.
const FILES_TO_COMPARE: u32 = 256;

struct Recorded {
    files: Arc<Sequence>,
    /// Who opened each file. Only the latest epoch of a kind keeps them.
    threads: Vec<u32>,
}

#[derive(Default)]
pub struct History {
    /// The latest last.
    recorded: Vec<Recorded>,
    /// Those of an earlier run, in order.
    archived: Vec<Arc<Sequence>>,
    /// The root, and the size of the list, for which the archive was read.
    recalled: Option<(FileId, u32)>,
    saved: u32,
    /// Epochs in a row that no order explained, short ones such as validation aside.
    pub unexplained_epochs: u32,
    /// The files of the earlier epoch that the present one is like.
    pub members: Option<Arc<Sequence>>,
    /// The present epoch reads them in an order that owes nothing to that one's.
    pub is_reshuffled: bool,
    /// What the job's list may be, given those.
    pub lists: Vec<List>,
}

impl History {
    /// The latest first.
    pub fn replays(&self) -> impl Iterator<Item = &Arc<Sequence>> {
        self.recorded.iter().rev().map(|recorded| &recorded.files).chain(&self.archived)
    }

    pub fn next_replay(&self, sequence: &Arc<Sequence>) -> Arc<Sequence> {
        let later = self.archived.iter().skip_while(|other| !Arc::ptr_eq(other, sequence)).nth(1);
        Arc::clone(later.unwrap_or(sequence))
    }

    /// Reads an earlier run's epochs, unless that was done for such lists.
    pub fn recall(&mut self, world: &World, dataset: &Dataset) {
        let key = dataset.lists.iter().map(|list| (dataset.root, list.files.len())).max();
        if key.is_some() && key != self.recalled {
            self.recalled = key;
            let lists: Vec<&Sequence> = dataset.lists.iter().map(|list| &*list.files).collect();
            let epochs = world.archive.epochs(&world.tree, dataset.root, &lists);
            self.archived = epochs.into_iter().map(Arc::new).collect();
        }
    }

    /// Saves an unexplained epoch for a rerun.
    pub fn save(&self, world: &mut World, root: FileId, epoch: &Epoch) {
        if self.saved < EPOCHS_KEPT && epoch.opens() >= MIN_EPOCH {
            world.archive.put_epoch(&world.tree, root, self.saved, &epoch.files);
        }
    }

    pub fn epoch_ended(&mut self, world: &mut World, root: FileId, epoch: Epoch, is_explained: bool) {
        if self.recorded.iter().all(|other| 2 * epoch.opens() >= other.files.len().into()) {
            self.unexplained_epochs = if is_explained { 0 } else { self.unexplained_epochs + 1 };
        }
        if is_explained {
            return;
        }
        self.save(world, root, &epoch);
        self.saved += 1;
        if self.recorded.len() == MAX_RECORDED {
            self.recorded.remove(0);
        }
        let is_same_kind =
            |other: &&mut Recorded| epoch.files.first().is_some_and(|&file| other.files.contains(file));
        self.recorded.iter_mut().filter(is_same_kind).for_each(|other| other.threads = Vec::new());
        self.recorded.push(Recorded { files: Arc::new(Sequence::new(epoch.files)), threads: epoch.threads });
    }

    /// Looks for the latest epoch that holds the workers' first opens. Returns whether there are new lists.
    pub fn match_up(&mut self, first_opens: &FirstOpens, dataset: &Dataset) -> bool {
        if self.replays().next().is_none() {
            return false;
        }
        let opened = first_opens.files();
        let holds = |epoch: &&Arc<Sequence>| {
            opened.iter().filter(|&&file| epoch.contains(file)).count() * 8 >= opened.len() * 7
        };
        let members = self.replays().find(holds).cloned();
        let is_same = members.as_ref().map(Arc::as_ptr) == self.members.as_ref().map(Arc::as_ptr);
        if is_same || opened.len() < OPENS_TO_MATCH {
            return false;
        }
        self.unmatch();
        if let Some(members) = &members {
            let trimmed = dataset.lists.iter().take(LISTS_TO_TRIM).filter_map(|list| {
                let whole = FileList {
                    label: list.label.to_string(),
                    root: dataset.root,
                    files: list.files.files().into(),
                };
                let part = whole.only_read(|file| members.contains(file))?;
                Some(List::new(Sequence::new(part.files), &part.label, Origin::Inferred))
            });
            let recorded = self.recorded.iter().find(|recorded| Arc::ptr_eq(&recorded.files, members));
            self.lists = trimmed.collect();
            if let Some(by_worker) = recorded.and_then(Recorded::by_worker) {
                self.lists.insert(self.lists.len().min(1), by_worker);
            }
        }
        self.members = members;
        !self.lists.is_empty()
    }

    /// In a shuffle, 38% of the steps lead back by over an eighth of the earlier order. Readers that keep to that
    /// order take hardly any such step. Each thread's steps are its own, as threads may be far apart.
    pub fn compare_order(&mut self, epoch: &Epoch) {
        let Some(earlier) = self.members.as_ref().filter(|files| files.len() >= FILES_TO_COMPARE) else {
            return;
        };
        if self.is_reshuffled {
            return;
        }
        let mut next_positions: BTreeMap<u32, u32> = BTreeMap::new();
        let latest_first = epoch.files.iter().zip(&epoch.threads).rev().take(FILES_TO_COMPARE as usize);
        let steps = latest_first.filter_map(|(&file, &thread)| {
            let position = earlier.position(file)?;
            let next = next_positions.insert(thread, position)?;
            Some(position.saturating_sub(next))
        });
        let leaps_back = steps.take(STEPS_TO_COMPARE).filter(|&back| back > earlier.len() / 8).count();
        self.is_reshuffled = leaps_back >= STEPS_TO_COMPARE / 4;
    }

    pub fn unmatch(&mut self) {
        (self.members, self.is_reshuffled, self.lists) = (None, false, Vec::new());
    }
}

impl Recorded {
    fn by_worker(&self) -> Option<List> {
        let mut workers: BTreeMap<u32, Vec<FileId>> = BTreeMap::new();
        for (&thread, &file) in self.threads.iter().zip(self.files.files()) {
            workers.entry(thread).or_default().push(file);
        }
        // The others looked at a sample, or ran a validation pass.
        let busiest = workers.values().map(Vec::len).max()?;
        workers.retain(|_, files| 2 * files.len() > busiest);
        let counts: Vec<u32> = workers.values().map(|files| files.len() as u32).collect();
        let origin = Origin::Recording(Arc::new(Recording::new(&counts)?));
        let files = Sequence::new(workers.into_values().flatten().collect());
        Some(List::new(files, "a list learned from an epoch", origin))
    }
}
