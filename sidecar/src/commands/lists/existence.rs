//! Tells whether each of many paths exists, without a round trip to the source for each.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use foreread_host::paths::exists;

/// After this many lookups, listing the directories is cheaper.
const LOOKUPS: usize = 256;

#[derive(Default)]
pub struct Existence {
    asked: usize,
    listings: HashMap<PathBuf, HashSet<OsString>>,
}

impl Existence {
    pub fn of(&mut self, path: &Path) -> bool {
        self.asked += 1;
        // A name that a listing lacks is still looked up, since its directory may not be readable.
        (self.asked > LOOKUPS && self.is_listed(path)) || exists(path)
    }

    fn is_listed(&mut self, path: &Path) -> bool {
        let Some((dir, name)) = path.parent().zip(path.file_name()) else { return false };
        let list = || {
            std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name()).collect()
        };
        self.listings.entry(dir.into()).or_insert_with(list).contains(name)
    }
}
