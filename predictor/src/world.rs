//! What all streams share.

use std::collections::VecDeque;

use crate::archive::Archive;
use crate::catalog::Catalog;
use crate::fetches::Fetches;
use crate::scouts::Scouts;
use crate::store::Store;
use crate::tree::Tree;
use crate::{EpochReport, FileId, Kind, Settings, Time};

pub struct World {
    pub now: Time,
    pub settings: Settings,
    pub tree: Tree,
    pub store: Store,
    pub catalog: Catalog,
    pub archive: Archive,
    pub fetches: Fetches,
    pub scouts: Scouts,
    /// The latest first, each with its stream's sentence.
    pub finished_epochs: VecDeque<(String, EpochReport)>,
}

impl World {
    pub fn new(settings: Settings) -> World {
        World {
            now: Time::ZERO,
            tree: Tree::default(),
            store: Store::new(&settings),
            catalog: Catalog::default(),
            archive: Archive::default(),
            fetches: Fetches::new(settings.tuning.max_fetches),
            scouts: Scouts::default(),
            finished_epochs: VecDeque::new(),
            settings,
        }
    }

    pub fn is_within(&self, id: FileId, dir: FileId) -> bool {
        self.tree.ancestry(id).any(|above| above == dir)
    }

    pub fn preload(&self, file: FileId) {
        self.tree.preload(file);
        self.store.preload(file);
    }

    pub fn needs_fetch(&self, file: FileId) -> bool {
        !self.store.holds_whole(file)
            && !self.fetches.is_fetching(file)
            && self.tree.kind(file) == Some(Kind::File)
    }

    /// Whether the file is held, and its check has used up more than `share` of the time that it holds for. A file
    /// that the plan vouches for also needs a check that says so.
    pub fn needs_check(&self, file: FileId, share: f64, vouched: bool) -> bool {
        if !self.store.holds(file) || self.fetches.is_fetching(file) {
            return false;
        }
        let age = self.settings.metadata_ttl.map(|ttl| ttl.min(Time::from_secs(1 << 26)).mul_f64(share));
        self.store.is_older(file, self.now, age) || (vouched && !self.store.is_vouched(file))
    }
}
