//! The files that readers have waited for longest.

use std::cmp::Reverse;
use std::time::Duration;

use hashbrown::HashMap;

use crate::FileId;

const MAX_FILES: usize = 512;

#[derive(Default)]
pub struct Slowest(HashMap<FileId, Duration>);

impl Slowest {
    pub fn add(&mut self, file: FileId, waited: Duration) {
        if waited.is_zero() {
            return;
        }
        if self.0.len() >= MAX_FILES {
            self.0 = self.first(MAX_FILES / 2).into_iter().collect();
        }
        let total = self.0.entry(file).or_default();
        *total = total.saturating_add(waited);
    }

    pub fn forget(&mut self, file: FileId) {
        self.0.remove(&file);
    }

    pub fn first(&self, count: usize) -> Vec<(FileId, Duration)> {
        let mut files: Vec<_> = self.0.iter().map(|(&file, &waited)| (file, waited)).collect();
        files.sort_by_key(|&(file, waited)| (Reverse(waited), file.index()));
        files.truncate(count);
        files
    }
}
