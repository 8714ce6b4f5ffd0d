//! Learns the questions that threads ask the source one after another, and tells what a thread that repeats them asks next.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foreread_predictor::Learned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::lru::{LruCache, bounded};

/// A slot's number follows it. The value is the postcard encoding of a list of `Stored`.
const KEY: &[u8] = b"start-up 1 ";
const SLOTS: usize = 8;
const MAX_THREADS: usize = 32;
const MAX_STEPS: usize = 1 << 14;
const MAX_PATH: usize = 1024;
/// Imports and scans list directories. A thread that lists fewer reads samples, which the predictor follows.
const MIN_LISTINGS: usize = 4;
/// A thread that has listed nothing in this many steps is no longer recorded.
const STEPS_TO_FIRST_LISTING: usize = 256;
const MATCHES_TO_START: usize = 3;
/// Each step that comes as expected pays for this many ahead, up to the lead.
const PAY: usize = 8;
const MAX_LEAD: usize = 256;
/// After this long, what was asked ahead is about to lapse, and is asked again.
const RENEWAL: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ask {
    Stat,
    List,
    Open,
    /// A lookup of a name that was absent.
    Probe,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub ask: Ask,
    pub path: Arc<[u8]>,
}

/// A step, with the length of the start that its path shares with the one before, and the rest.
type Stored = (Ask, usize, Vec<u8>);

#[derive(Clone, Default)]
struct Sequence {
    steps: Vec<Step>,
    positions: HashMap<u64, usize>,
    listings: usize,
}

#[derive(Default)]
struct Thread {
    recording: Sequence,
    /// How many of its steps have been kept, and in which slot.
    kept: Option<(usize, usize)>,
    cursor: Option<Cursor>,
}

struct Cursor {
    slot: usize,
    at: usize,
    matches: usize,
    /// When each of the steps after `at` was sent for.
    sent: VecDeque<Duration>,
}

pub struct Sequences {
    known: [Sequence; SLOTS],
    next_slot: usize,
    threads: LruCache<u32, Thread>,
    unsaved: Vec<Learned>,
}

impl Step {
    fn hash(&self) -> u64 {
        xxh3_64_with_seed(&self.path, self.ask as u64)
    }
}

impl Sequence {
    /// Only a step's first time counts. Returns whether this was that.
    fn push(&mut self, step: Step) -> bool {
        if self.positions.contains_key(&step.hash()) {
            return false;
        }
        let is_of_samples = self.listings == 0 && self.steps.len() >= STEPS_TO_FIRST_LISTING;
        if self.steps.len() < MAX_STEPS && step.path.len() <= MAX_PATH && !is_of_samples {
            self.listings += usize::from(step.ask == Ask::List);
            self.positions.insert(step.hash(), self.steps.len());
            self.steps.push(step);
        }
        true
    }

    fn encode(&self) -> Vec<u8> {
        let mut before: &[u8] = &[];
        let mut stored: Vec<Stored> = Vec::new();
        for Step { ask, path } in &self.steps {
            let shared = before.iter().zip(path.iter()).take_while(|(one, other)| one == other).count();
            stored.push((*ask, shared, path[shared..].into()));
            before = path;
        }
        postcard::to_stdvec(&stored).unwrap_or_default()
    }

    fn decode(bytes: &[u8]) -> Sequence {
        let (mut sequence, mut path) = (Sequence::default(), Vec::new());
        for (ask, shared, rest) in postcard::from_bytes::<Vec<Stored>>(bytes).unwrap_or_default() {
            path.truncate(shared.min(MAX_PATH));
            path.extend(rest);
            sequence.push(Step { ask, path: path.as_slice().into() });
        }
        sequence
    }
}

impl Cursor {
    /// Moves to `position`, and returns the positions to send for now.
    fn advance(&mut self, now: Duration, position: usize) -> std::ops::Range<usize> {
        self.sent.drain(..self.sent.len().min(position - self.at));
        if self.sent.front().is_some_and(|&sent| now - sent > RENEWAL) {
            self.sent.clear();
        }
        self.at = position;
        self.matches += 1;
        let lead = if self.matches < MATCHES_TO_START { 0 } else { MAX_LEAD.min(self.sent.len() + PAY) };
        let wanted = position + 1 + self.sent.len()..position + 1 + lead;
        self.sent.extend(wanted.clone().map(|_| now));
        wanted
    }
}

impl Default for Sequences {
    fn default() -> Sequences {
        Sequences {
            known: Default::default(),
            next_slot: 0,
            threads: bounded(MAX_THREADS),
            unsaved: Vec::new(),
        }
    }
}

impl Sequences {
    /// False if it is not one of these.
    pub fn restore(&mut self, learned: &Learned) -> bool {
        let Some(&[slot]) = learned.key.strip_prefix(KEY) else { return false };
        let slot = usize::from(slot) % SLOTS;
        self.known[slot] = Sequence::decode(&learned.value);
        self.next_slot = (slot + 1) % SLOTS;
        true
    }

    /// Takes a thread's step, and returns those to send for now.
    pub fn note(&mut self, now: Duration, thread: u32, step: Step) -> Vec<Step> {
        if !self.threads.contains(&thread) {
            self.keep_recordings();
        }
        let (thread, hash) = (self.threads.get_or_insert_mut(thread, Thread::default), step.hash());
        if !thread.recording.push(step) {
            return Vec::new();
        }
        let position_in = |slot: usize| self.known[slot].positions.get(&hash).copied();
        if let Some(cursor) = &mut thread.cursor
            && let Some(position) =
                position_in(cursor.slot).filter(|at| (cursor.at + 1..=cursor.at + MAX_LEAD).contains(at))
        {
            let wanted = cursor.advance(now, position);
            return self.known[cursor.slot]
                .steps
                .iter()
                .skip(wanted.start)
                .take(wanted.len())
                .cloned()
                .collect();
        }
        let slots = thread.cursor.iter().map(|cursor| cursor.slot).chain(0..SLOTS);
        if let Some((slot, at)) = slots.filter_map(|slot| Some((slot, position_in(slot)?))).next() {
            thread.cursor = Some(Cursor { slot, at, matches: 1, sent: VecDeque::new() });
        }
        Vec::new()
    }

    /// Makes what the threads have asked so far known. Each takes the place of the sequence that it followed, unless it
    /// was only a short part of that.
    pub fn keep_recordings(&mut self) {
        for (_, thread) in self.threads.iter_mut() {
            let len = thread.recording.steps.len();
            let has_grown = thread.kept.is_none_or(|(kept, _)| len > kept + kept / 8);
            if thread.recording.listings < MIN_LISTINGS || !has_grown {
                continue;
            }
            let followed = thread
                .cursor
                .as_ref()
                .filter(|cursor| cursor.matches >= MATCHES_TO_START)
                .map(|cursor| cursor.slot);
            let slot = match thread.kept.map(|(_, slot)| slot).or(followed) {
                Some(slot) if len < self.known[slot].steps.len() => continue,
                Some(slot) => slot,
                None => self.next_slot,
            };
            if slot == self.next_slot {
                self.next_slot = (slot + 1) % SLOTS;
            }
            self.known[slot] = thread.recording.clone();
            thread.kept = Some((len, slot));
            self.unsaved
                .push(Learned { key: [KEY, &[slot as u8]].concat(), value: thread.recording.encode() });
        }
    }

    pub fn take_unsaved(&mut self) -> Vec<Learned> {
        std::mem::take(&mut self.unsaved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(number: usize) -> Step {
        Step {
            ask: [Ask::List, Ask::Stat, Ask::Open][number % 3],
            path: format!("env/{}", number / 3).as_bytes().into(),
        }
    }

    fn remounted_after(steps: impl Iterator<Item = Step>) -> Sequences {
        let (mut first, mut second) = (Sequences::default(), Sequences::default());
        steps.for_each(|step| assert_eq!(first.note(Duration::ZERO, 1, step), []));
        first.keep_recordings();
        first.take_unsaved().iter().for_each(|learned| assert!(second.restore(learned)));
        second
    }

    #[test]
    fn a_repeat_in_a_later_mount_has_each_step_sent_for_once_before_it_comes_though_it_skips_some() {
        let (mut sequences, mut sent) = (remounted_after((0..3000).map(step)), Vec::new());
        for number in (0..3000).filter(|number| number % 100 != 50) {
            assert!(number < MATCHES_TO_START || sent.contains(&step(number)));
            sent.extend(sequences.note(Duration::ZERO, 2, step(number)));
        }
        assert_eq!(sent, (MATCHES_TO_START..3000).map(step).collect::<Vec<_>>());
    }

    #[test]
    fn a_thread_that_lists_nothing_is_not_learned() {
        let sequences = remounted_after((0..3000).map(step).filter(|step| step.ask != Ask::List));
        assert!(sequences.known.iter().all(|known| known.steps.is_empty()));
    }

    #[test]
    fn format_1_is_read() {
        let mut sequences = Sequences::default();
        assert!(sequences.restore(&Learned {
            key: b"start-up 1 \0".into(),
            value: b"\x02\x00\x00\x05env/0\x01\x05\x00".into()
        }));
        assert_eq!(sequences.known[0].steps, [Ask::Stat, Ask::List].map(|ask| Step { ask, ..step(0) }));
    }
}
