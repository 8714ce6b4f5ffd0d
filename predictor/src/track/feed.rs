//! An order that arrives in parts, a bounded way ahead of its readers, and may never end.
//!
//! A [`super::Pass`] has to find out how a whole order is dealt to ranks and workers. A feed is one loader's
//! own, and says how far apart its workers may be. Each of its samples reads whole files, ranges, or both.
//!
//! It learns how far the job has come from its opens and its reports. A read of a range that is in place shows
//! neither, so without reports a few ranges are left unfetched, as markers, and their misses tell.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::{HashMap, HashSet};

use super::places::Places;
use crate::store::{Owner, Store};
use crate::tree::Tree;
use crate::{Arrival, Extent, FileId, Read};

/// Several times what a scout runs ahead. Past this, reads are passed over.
const MAX_ENTRIES: usize = 1 << 16;
/// No order is this long. Numbers are kept below it, so that no sum overflows.
const MAX_SAMPLE: u64 = 1 << 62;
/// Beyond the spread: room for samples that open no file after all.
const MIN_SLACK: u64 = 16;
/// An open is far ahead if it passes over this many reads. Chance makes few shorter steps, and they do no harm.
const FAR_READS: usize = 16;
/// A range is compared with this many of its sample's latest, since a scout names it again in each wave.
const REPEAT_REACH: usize = 64;
/// An urgent range up to this long is taken for a part of an index.
const MAX_INDEX_BYTES: u64 = 16 << 10;
const MARKERS_IN_A_LOOKAHEAD: u64 = 8;
/// A miss is looked for among this many entries past the plan. Further off, a match may well be chance.
const MISS_REACH: usize = 256;

/// A sample's number, and then the order in which its reads were named.
type Key = (u64, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Claim {
    None,
    /// A range that the scout wanted before the plan had come to it.
    Early,
    Planned,
}

struct Entry {
    /// With a length of 0, a whole file.
    extent: Extent,
    claim: Claim,
    /// The bytes of RAM that the claim of a range took.
    cost: u64,
}

impl Entry {
    fn is_whole(&self) -> bool {
        self.extent.len == 0
    }
}

/// The RAM that a feed's claims of ranges take, or may take.
#[derive(Clone, Copy, Default)]
pub struct RangeBytes {
    pub planned: u64,
    pub early: u64,
}

/// Samples that the job has newly left behind.
#[derive(Clone, Copy, Default)]
pub struct Passed {
    pub samples: u64,
    /// Those of which the plan had claimed a range.
    pub predicted: u64,
}

#[derive(Default)]
pub struct Feed {
    entries: BTreeMap<Key, Entry>,
    /// The rest of an order that was given all at once.
    backlog: VecDeque<Extent>,
    serial: u64,
    /// The unopened entries of each whole file, in ascending order.
    unopened: HashMap<FileId, VecDeque<Key>>,
    /// The files in which it has named ranges.
    ranged: HashSet<FileId>,
    /// One past the furthest sample that was named.
    end: u64,
    /// One past the furthest sample that the job is known to have begun.
    frontier: u64,
    places: Places,
    /// The job has left all samples below this behind.
    done: u64,
    has_reports: bool,
    /// How many whole files it has named, and for how many samples.
    files_named: u64,
    samples_with_files: u64,
    next_file: Key,
    next_check: Key,
    next_range: Key,
    bytes_since_marker: u64,
    urgent: VecDeque<Key>,
    /// Urgent ranges that were claimed, and may be on their way.
    awaited: Vec<Extent>,
    is_urgent_blocked: bool,
    pub spread: u32,
    /// Of whole files.
    pub claims: u32,
    pub range_claims: u32,
    pub range_bytes: RangeBytes,
}

impl Feed {
    pub fn extend(&mut self, reads: &[Read], tree: &Tree) {
        let mut last_with_file = None;
        for read in reads {
            let sample = read.sample.unwrap_or(self.end).min(MAX_SAMPLE);
            if sample < self.done || self.is_full() {
                continue;
            }
            self.end = self.end.max(sample + 1);
            if read.is_whole() {
                self.samples_with_files += u64::from(last_with_file.replace(sample) != Some(sample));
                self.add_file(sample, read.extent);
            } else {
                self.add_range(sample, read.extent.within(tree.size(read.extent.file)), read.is_urgent);
            }
        }
        self.is_urgent_blocked = false;
    }

    /// Takes an order of any length, each range a sample.
    pub fn set_backlog(&mut self, ranges: &[Extent], tree: &Tree) {
        self.ranged.extend(ranges.iter().filter(|range| range.len > 0).map(|range| range.file));
        self.backlog = ranges.iter().copied().collect();
        self.refill(tree);
    }

    pub fn refill(&mut self, tree: &Tree) {
        while self.entries.len() < MAX_ENTRIES / 2
            && let Some(extent) = self.backlog.pop_front()
        {
            self.extend(&[Read { sample: None, extent, is_urgent: false }], tree);
        }
    }

    fn is_full(&self) -> bool {
        self.entries.len() >= MAX_ENTRIES
    }

    fn insert(&mut self, sample: u64, extent: Extent) -> Key {
        self.serial += 1;
        let key = (sample, self.serial);
        self.entries.insert(key, Entry { extent, claim: Claim::None, cost: 0 });
        key
    }

    fn add_file(&mut self, sample: u64, extent: Extent) {
        let key = self.insert(sample, extent);
        let keys = self.unopened.entry(extent.file).or_default();
        keys.insert(keys.partition_point(|&other| other < key), key);
        self.files_named += 1;
        self.next_file = self.next_file.min(key);
        self.next_check = self.next_check.min(key);
    }

    fn add_range(&mut self, sample: u64, range: Extent, is_urgent: bool) {
        self.ranged.insert(range.file);
        for piece in range.pieces() {
            if self.is_full() {
                return;
            }
            let mut latest = self.entries.range((sample, 0)..(sample + 1, 0)).rev().take(REPEAT_REACH);
            let known = latest.find(|(_, entry)| entry.extent.contains(&piece)).map(|(&key, _)| key);
            let key = known.unwrap_or_else(|| self.insert(sample, piece));
            if known.is_none() {
                self.next_range = self.next_range.min(key);
            }
            if is_urgent && self.urgent.len() < MAX_ENTRIES {
                self.urgent.push_back(key);
            }
        }
    }

    pub fn frontier(&self) -> u64 {
        self.frontier
    }

    /// Samples past the furthest that the job has begun.
    pub fn remaining(&self) -> u64 {
        self.end.saturating_sub(self.frontier) + self.backlog.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.backlog.is_empty()
    }

    /// Whether the file is due to be read whole.
    pub fn contains(&self, file: FileId) -> bool {
        self.unopened.contains_key(&file)
    }

    pub fn has_reports(&self) -> bool {
        self.has_reports
    }

    pub fn has_files(&self) -> bool {
        self.files_named > 0
    }

    pub fn has_ranges(&self) -> bool {
        !self.ranged.is_empty()
    }

    pub fn has_ranges_of(&self, file: FileId) -> bool {
        self.ranged.contains(&file)
    }

    /// How many whole files a sample has, of those that have any.
    pub fn files_in_a_sample(&self) -> u32 {
        let files = self.files_named as f64 / self.samples_with_files.max(1) as f64;
        (files.round() as u32).max(1)
    }

    fn slack(&self) -> u64 {
        u64::from(self.spread) + MIN_SLACK
    }

    /// 0 if the file is this thread's next, and more the further it is from the readers. `None` if they cannot be opening it.
    pub fn distance(&self, file: FileId, thread: u32) -> Option<u64> {
        let &(sample, _) = self.unopened.get(&file)?.front()?;
        let distance = Some(sample.abs_diff(self.frontier)).filter(|&distance| distance <= self.slack())?;
        let follows_on = self.places.is_at(thread, sample) || self.places.is_next(thread, sample);
        Some(if follows_on { 0 } else { distance + 1 })
    }

    /// Takes an open of the file where it is next due. True if the plan had claimed it.
    pub fn accept(&mut self, file: FileId, thread: u32, store: &mut Store) -> bool {
        let Some(&key) = self.unopened.get(&file).and_then(VecDeque::front) else { return false };
        let was_claimed = self.retire(key, store);
        let mut passed_over = self.entries.range((self.frontier.min(key.0), 0)..(key.0, 0));
        if self.places.arrive(thread, key.0, passed_over.nth(FAR_READS).is_some()) {
            self.frontier = self.frontier.max(key.0 + 1);
        }
        if !self.has_reports {
            self.pass(self.frontier.saturating_sub(self.slack()), store);
        }
        was_claimed
    }

    /// Takes the job's word that it has read all samples below `done`.
    pub fn report(&mut self, done: u64, store: &mut Store) -> Passed {
        self.has_reports = true;
        self.pass(done.min(MAX_SAMPLE), store)
    }

    /// Takes a read that missed, which shows where a job that makes no reports is. `None` if it is not in the order.
    pub fn missed(&mut self, extent: Extent, store: &mut Store) -> Option<Passed> {
        let planned = self.entries.range(..self.next_range);
        let mut near = planned.chain(self.entries.range(self.next_range..).take(MISS_REACH));
        let is_it =
            |entry: &Entry| entry.claim == Claim::None && !entry.is_whole() && entry.extent.overlaps(&extent);
        let (&key, _) = near.find(|(_, entry)| is_it(entry))?;
        self.retire(key, store);
        self.frontier = self.frontier.max(key.0 + 1);
        Some(self.pass(key.0.saturating_sub(self.spread.into()), store))
    }

    /// Retires all samples below `done`.
    fn pass(&mut self, done: u64, store: &mut Store) -> Passed {
        let mut passed = Passed { samples: done.saturating_sub(self.done), predicted: 0 };
        self.done = self.done.max(done);
        self.frontier = self.frontier.max(done);
        let mut last_predicted = None;
        while let Some((&key, entry)) = self.entries.first_key_value().filter(|(key, _)| key.0 < done) {
            if !entry.is_whole() && entry.claim != Claim::None && last_predicted.replace(key.0) != Some(key.0)
            {
                passed.predicted += 1;
            }
            self.retire(key, store);
        }
        self.is_urgent_blocked = false;
        passed
    }

    /// A whole file's entry must be its first unopened one. True if the entry was claimed.
    fn retire(&mut self, key: Key, store: &mut Store) -> bool {
        let Some(entry) = self.entries.remove(&key) else { return false };
        let file = entry.extent.file;
        if entry.is_whole()
            && let Some(keys) = self.unopened.get_mut(&file)
        {
            keys.pop_front();
            if keys.is_empty() {
                self.unopened.remove(&file);
            }
        }
        match entry.claim {
            Claim::None => return false,
            _ if entry.is_whole() => self.claims -= 1,
            Claim::Early => self.range_bytes.early -= entry.cost,
            Claim::Planned => self.range_bytes.planned -= entry.cost,
        }
        self.range_claims -= u32::from(!entry.is_whole());
        release(&entry, store);
        true
    }

    /// Gives up the claims of whole files. Their planning starts again from the readers.
    pub fn release_files(&mut self, store: &mut Store) {
        if self.claims > 0 {
            self.release_where(store, Entry::is_whole);
        }
        (self.claims, self.next_file, self.next_check) = Default::default();
    }

    pub fn release_all(&mut self, store: &mut Store) {
        self.release_files(store);
        if self.range_claims > 0 {
            self.release_where(store, |_| true);
        }
        (self.range_claims, self.range_bytes, self.next_range) = Default::default();
    }

    fn release_where(&mut self, store: &mut Store, is_meant: impl Fn(&Entry) -> bool) {
        for entry in self.entries.values_mut().filter(|entry| entry.claim != Claim::None && is_meant(entry)) {
            release(entry, store);
            entry.claim = Claim::None;
        }
    }

    /// Claims the most urgent whole file, up to `reach` files past the readers.
    pub fn claim_next(&mut self, reach: u32, owner: Owner, store: &mut Store) -> Option<FileId> {
        let limit = self.limit(reach);
        let is_wanted = |entry: &Entry| entry.is_whole() && entry.claim == Claim::None;
        let entry = advance(&mut self.entries, &mut self.next_file, limit, is_wanted)?;
        entry.claim = Claim::Planned;
        self.claims += 1;
        store.claim(entry.extent.file, owner);
        Some(entry.extent.file)
    }

    /// Yields each unopened file, as it comes within `horizon` files of the readers.
    pub fn next_due(&mut self, horizon: u32) -> Option<FileId> {
        let limit = self.limit(horizon);
        advance(&mut self.entries, &mut self.next_check, limit, Entry::is_whole)
            .map(|entry| entry.extent.file)
    }

    /// The first sample that lies over `files` whole files past the readers.
    fn limit(&self, files: u32) -> u64 {
        if self.has_files() { self.frontier + u64::from(files.div_ceil(self.files_in_a_sample())) } else { 0 }
    }

    /// Claims the next range that the scout waits for, and returns it with the parts to fetch.
    pub fn claim_urgent(&mut self, most: RangeBytes, store: &mut Store) -> Option<(Extent, Vec<Extent>)> {
        while let Some(key) = self.urgent.front() {
            let Some(entry) = self.entries.get_mut(key) else {
                self.urgent.pop_front();
                continue;
            };
            let mut absent = Vec::new();
            if entry.claim == Claim::None {
                // One that the plan has passed is about to be read by the job, and does not wait behind later ones.
                let is_due = *key <= self.next_range || self.range_bytes.early < most.early;
                entry.cost = store.range_cost(entry.extent);
                let claimed = if is_due { store.claim_range(entry.extent) } else { None };
                self.is_urgent_blocked = claimed.is_none();
                absent = claimed?;
                entry.claim = Claim::Early;
                self.range_bytes.early += entry.cost;
                self.range_claims += 1;
            }
            self.urgent.pop_front();
            if entry.extent.len <= MAX_INDEX_BYTES {
                store.mark_index(entry.extent);
            }
            if store.is_arriving(entry.extent) && self.awaited.len() < MAX_ENTRIES {
                self.awaited.push(entry.extent);
            }
            return Some((entry.extent, absent));
        }
        None
    }

    /// Claims the range that the job will read soonest, and returns it with the parts to fetch.
    pub fn claim_range(&mut self, most: RangeBytes, store: &mut Store) -> Option<(Extent, Vec<Extent>)> {
        while self.has_ranges() && self.range_bytes.planned < most.planned {
            let (&key, entry) = self.entries.range_mut(self.next_range..).next()?;
            let mut claimed = None;
            match entry.claim {
                _ if entry.is_whole() => {}
                Claim::Planned => {}
                Claim::Early => {
                    entry.claim = Claim::Planned;
                    self.range_bytes.early -= entry.cost;
                    self.range_bytes.planned += entry.cost;
                    claimed = Some((entry.extent, Vec::new()));
                }
                Claim::None
                    if !self.has_reports
                        && self.bytes_since_marker > most.planned / MARKERS_IN_A_LOOKAHEAD =>
                {
                    self.bytes_since_marker = 0;
                }
                Claim::None => {
                    entry.cost = store.range_cost(entry.extent);
                    claimed = Some((entry.extent, store.claim_range(entry.extent)?));
                    entry.claim = Claim::Planned;
                    self.range_bytes.planned += entry.cost;
                    self.range_claims += 1;
                    self.bytes_since_marker += entry.cost;
                }
            }
            self.next_range = after(key);
            if claimed.is_some() {
                return claimed;
            }
        }
        None
    }

    pub fn forget_arrived(&mut self, store: &Store) {
        self.awaited.retain(|&extent| store.is_arriving(extent));
    }

    pub fn arrival(&self, store: &Store) -> Arrival {
        if self.awaited.iter().rev().any(|&extent| store.is_arriving(extent)) {
            Arrival::Pending
        } else if self.urgent.is_empty() {
            Arrival::Arrived
        } else if self.is_urgent_blocked {
            Arrival::NoRoom
        } else {
            Arrival::Pending
        }
    }
}

fn after((sample, serial): Key) -> Key {
    (sample, serial + 1)
}

fn release(entry: &Entry, store: &mut Store) {
    if entry.is_whole() {
        store.release(entry.extent.file);
    } else {
        store.release_range(entry.extent);
    }
}

/// Moves `cursor` past the next wanted entry of a sample below `limit`, and returns that.
fn advance<'a>(
    entries: &'a mut BTreeMap<Key, Entry>,
    cursor: &mut Key,
    limit: u64,
    is_wanted: impl Fn(&Entry) -> bool,
) -> Option<&'a mut Entry> {
    for (&key, entry) in entries.range_mut(*cursor..).take_while(|(key, _)| key.0 < limit) {
        *cursor = after(key);
        if is_wanted(entry) {
            return Some(entry);
        }
    }
    None
}
