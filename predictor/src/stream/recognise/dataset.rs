//! Where a stream's files are, and the lists that the job may have made of them.

use std::collections::VecDeque;

use super::list::{List, Origin};
use crate::index::names::{self, Extensions};
use crate::index::{self, Candidates, FileList};
use crate::track::Sequence;
use crate::tree::Tree;
use crate::world::World;
use crate::{Action, FileId, UserId};

pub const HINTED: &str = "hinted list";
const MAX_LISTS: usize = 16;
/// Two samples of one dataset part at most this many directories up, as in `speaker/chapter/a.flac`.
const MAX_CLIMB: usize = 4;
/// Fewer opens say too little about which directories the dataset has.
const SAMPLES_FOR_LISTINGS: usize = 4;
/// Making lists takes time in proportion to the dataset. After this many tries, it is rationed.
const FREE_BUILDS: u64 = 6;

#[derive(PartialEq, Eq)]
enum Sort {
    Family(Extensions),
    Code,
    Extension(Vec<u8>),
}

fn sort_of(tree: &Tree, file: FileId) -> Sort {
    if names::is_code_name(tree.name(file)) {
        return Sort::Code;
    }
    let extension = names::extension(tree.name(file));
    // What follows the last dot of `1.2.840.113` or `part.0007` is no type.
    let is_type = extension.iter().any(u8::is_ascii_alphabetic) && extension.len() <= 11;
    let plain = || Sort::Extension(if is_type { extension.to_ascii_lowercase() } else { Vec::new() });
    names::family(extension).map_or_else(plain, Sort::Family)
}

/// Whether the file is a picture, a sound or a video.
pub fn is_media(tree: &Tree, file: FileId) -> bool {
    matches!(sort_of(tree, file), Sort::Family(_))
}

pub struct Dataset {
    /// The deepest directory that holds every file that was opened.
    pub root: FileId,
    sort: Sort,
    /// The likeliest first.
    pub lists: Vec<List>,
    /// A shuffle of the first list has predicted opens.
    pub is_confirmed: bool,
    /// Something has happened that may yield other lists.
    pub is_stale: bool,
    /// The lists are to be made again as soon as the listings and manifests that they need are in.
    is_waiting: bool,
    to_list: VecDeque<FileId>,
    being_listed: Vec<FileId>,
    pub builds: u64,
    next_build: u64,
}

impl Dataset {
    pub fn new(tree: &Tree, file: FileId) -> Dataset {
        Dataset {
            root: tree.parent(file).unwrap_or(FileId::ROOT),
            sort: sort_of(tree, file),
            lists: Vec::new(),
            is_confirmed: false,
            is_stale: true,
            is_waiting: false,
            to_list: VecDeque::new(),
            being_listed: Vec::new(),
            builds: 0,
            next_build: 0,
        }
    }

    pub fn len(&self) -> Option<u32> {
        self.lists.first().map(|list| list.files.len())
    }

    pub fn is_alike(&self, tree: &Tree, file: FileId) -> bool {
        sort_of(tree, file) == self.sort
    }

    pub fn is_within_reach(&self, world: &World, file: FileId) -> bool {
        world.tree.ancestry(file).skip(1).take(MAX_CLIMB + 1).any(|dir| world.is_within(self.root, dir))
    }

    pub fn widen(&mut self, world: &World, file: FileId) {
        if !world.is_within(file, self.root) {
            let shared = world.tree.ancestry(file).find(|&dir| world.is_within(self.root, dir));
            self.root = shared.unwrap_or(self.root);
        }
    }

    /// A reader listed `dir`, so it may be about to make a new list.
    pub fn saw_listed(&mut self, world: &World, dir: FileId) {
        self.is_stale |= world.is_within(dir, self.root);
    }

    pub fn saw_manifest(&mut self) {
        self.is_stale = true;
    }

    /// An order of this list has predicted opens. The list that it was inferred from still tells whose files are whose.
    pub fn confirm(&mut self, list: &List) {
        let is_inferred = matches!(list.origin, Origin::Inferred | Origin::Remembered);
        let widest = self
            .lists
            .iter()
            .filter(|other| is_inferred && !other.is(list))
            .max_by_key(|other| other.files.len());
        (self.lists, self.is_confirmed) = ([list].into_iter().chain(widest).cloned().collect(), true);
    }

    /// Puts a hinted list first.
    pub fn declare(&mut self, list: FileList) {
        let list = self.adopt(list, Origin::Declared);
        self.lists.retain(|other| !other.is(&list));
        self.lists.truncate(MAX_LISTS - 1);
        self.lists.insert(0, list);
    }

    /// A list that is known already stays the same object, so that its search goes on.
    fn adopt(&self, list: FileList, origin: Origin) -> List {
        let known = self.lists.iter().find(|known| known.files.files() == list.files).cloned();
        known.unwrap_or_else(|| List::new(Sequence::new(list.files), &list.label, origin))
    }

    pub fn next_listing(&mut self, world: &World, user: UserId) -> Option<Action> {
        let is_wanted = |&dir: &FileId| {
            world.tree.listing(dir).is_none() && !world.fetches.is_in_flight(Action::List { dir, user })
        };
        let dir = std::iter::from_fn(|| self.to_list.pop_front()).find(is_wanted)?;
        self.being_listed.push(dir);
        Some(Action::List { dir, user })
    }

    pub fn listed(&mut self, dir: FileId) {
        self.being_listed.retain(|&other| other != dir);
    }

    /// Whether what the last build asked for has come.
    pub fn is_ready(&self, world: &World, user: UserId) -> bool {
        self.is_waiting
            && self.to_list.is_empty()
            && self.being_listed.is_empty()
            && !world.catalog.is_reading(user)
    }

    pub fn wants_build(&self, opened: &[FileId], tick: u64) -> bool {
        let lacks =
            |list: &List| opened.iter().filter(|&&f| !list.files.contains(f)).count() * 8 > opened.len();
        let is_due = !self.is_waiting && tick >= self.next_build;
        // A program's imports are no epoch. With no list, no order is searched for and nothing is warmed.
        is_due && self.sort != Sort::Code && (self.is_stale || self.lists.first().is_none_or(lacks))
    }

    pub fn build(&mut self, world: &mut World, user: UserId, opened: &[FileId], tick: u64) {
        let (tree, catalog) = (&world.tree, &world.catalog);
        let mut found: Vec<(Origin, Candidates)> = Vec::new();
        for known in catalog.manifests.iter().filter(|known| known.user == user) {
            found.push((Origin::Declared, known.lists(tree, opened)));
        }
        self.is_stale = opened.len() < SAMPLES_FOR_LISTINGS;
        if !self.is_stale {
            found.push((Origin::Remembered, world.archive.lists(tree, self.root, opened)));
            found.push((
                Origin::Listings,
                index::from_listings(tree, &|dir| catalog.walked.contains(&dir), opened),
            ));
        }

        let holds_most = |list: &&List| {
            opened.iter().filter(|&&file| list.files.contains(file)).count() * 4 >= opened.len() * 3
        };
        let is_lasting =
            |&(i, list): &(usize, &List)| (i == 0 && self.is_confirmed) || &*list.label == HINTED;
        let lasting = self.lists.iter().enumerate().filter(is_lasting).map(|(_, list)| list);
        let mut lists: Vec<List> = lasting.filter(holds_most).cloned().collect();
        self.is_confirmed &= lists.first().zip(self.lists.first()).is_some_and(|(new, old)| new.is(old));
        let was_waiting = std::mem::take(&mut self.is_waiting);
        for (origin, candidates) in found {
            for list in candidates.lists {
                if lists.len() < MAX_LISTS && lists.iter().all(|other| other.files.files() != list.files) {
                    lists.push(self.adopt(list, origin.clone()));
                }
            }
            self.to_list.extend(candidates.unlisted);
            for file in candidates.unread.into_iter().filter(|_| !was_waiting) {
                world.catalog.saw_manifest(world.now, file, user);
            }
        }
        self.lists = lists;
        self.builds += 1;
        // A directory that cannot be listed is asked for again and again, so waiting has its limit too.
        let may_wait = !was_waiting || self.builds < 2 * FREE_BUILDS;
        self.is_waiting = may_wait && (!self.to_list.is_empty() || world.catalog.is_reading(user));
        if self.builds >= FREE_BUILDS {
            self.next_build = tick + u64::from(self.len().unwrap_or(0) / 8);
        }
    }
}
