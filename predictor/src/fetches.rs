//! The one budget of work in flight on the source.
//!
//! More fetches hide more latency until the link is full. Past that they only queue, and a reader's own miss
//! queues behind them. So the limit sinks while fetches take several times what they took at best. It never
//! rises past the [`Depth`] that has proved useful.

use std::time::Duration;

use hashbrown::HashMap;

use crate::depth::Depth;
use crate::store::MAX_WINDOW_FILE;
use crate::{Action, Extent, FileId, Outcome, Time};

/// The limit does not sink below this, which keeps a full link busy.
const MIN_LIMIT: f64 = 16.0;
/// Fetches that take this many times the best average are queueing.
const QUEUEING: f64 = 4.0;
/// The same for this many fetches after a miss, when readers wait in that queue too.
const QUEUEING_BESIDE_MISSES: f64 = 1.5;
const FETCHES_BESIDE_A_MISS: u32 = 128;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

struct Flight {
    /// The stream that asked, if one did.
    stream: Option<u64>,
    is_vouched_fetch: bool,
}

pub struct Fetches {
    in_flight: HashMap<Key, Flight>,
    max: u32,
    depth: Depth,
    limit: f64,
    /// In seconds: a moving average, and its lowest value.
    latency: Option<f64>,
    best_latency: f64,
    beside_miss: u32,
    backoff: Duration,
    paused_until: Option<Time>,
}

/// No two actions in flight have the same.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    File(FileId),
    /// A manifest may be fetched and parsed at the same time.
    Content(FileId),
    Range {
        extent: Extent,
        ahead: bool,
    },
}

fn key(action: Action) -> Key {
    match action {
        Action::Fetch { file, .. } | Action::Revalidate { file, .. } => Key::File(file),
        Action::List { dir: id, .. } | Action::ReadManifest { file: id, .. } => Key::Content(id),
        Action::FetchRange { extent, ahead, .. } => Key::Range { extent, ahead },
    }
}

impl Fetches {
    pub fn new(max: u32) -> Fetches {
        let depth = Depth::new(max);
        Fetches {
            in_flight: HashMap::new(),
            max,
            limit: depth.get().into(),
            depth,
            latency: None,
            best_latency: f64::INFINITY,
            beside_miss: 0,
            backoff: Duration::ZERO,
            paused_until: None,
        }
    }

    pub fn set_max(&mut self, max: u32) {
        if max != self.max {
            (self.max, self.depth) = (max, Depth::new(max));
            self.limit = self.depth.get().into();
        }
    }

    pub fn count(&self) -> u32 {
        self.in_flight.len() as u32
    }

    /// While the source fails, one fetch at a time finds out whether it is back.
    pub fn limit(&self) -> u32 {
        if self.backoff.is_zero() { self.limit as u32 } else { self.max.min(1) }
    }

    pub fn has_room(&mut self, now: Time) -> bool {
        self.paused_until.take_if(|until| *until <= now);
        self.paused_until.is_none() && self.count() < self.limit()
    }

    pub fn paused_until(&self) -> Option<Time> {
        self.paused_until
    }

    pub fn is_fetching(&self, file: FileId) -> bool {
        self.in_flight.contains_key(&Key::File(file))
    }

    pub fn is_fetching_vouched(&self, file: FileId) -> bool {
        self.in_flight.get(&Key::File(file)).is_some_and(|flight| flight.is_vouched_fetch)
    }

    pub fn is_in_flight(&self, action: Action) -> bool {
        self.in_flight.contains_key(&key(action))
    }

    pub fn start(&mut self, action: Action, stream: Option<u64>) {
        let is_vouched_fetch = matches!(action, Action::Fetch { vouched: true, .. });
        self.in_flight.insert(key(action), Flight { stream, is_vouched_fetch });
        self.depth.started(self.count());
    }

    /// Returns the stream that asked for the action.
    pub fn finish(&mut self, now: Time, action: Action, outcome: Outcome) -> Option<u64> {
        match outcome {
            Outcome::Failed if self.paused_until.is_none_or(|until| until <= now) => {
                self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, MAX_BACKOFF);
                self.paused_until = Some(now + self.backoff);
            }
            Outcome::Done { bytes, took } => {
                self.backoff = Duration::ZERO;
                // The time of a listing or of a large file says more of its size than of the source.
                let is_telling = match action {
                    Action::Fetch { .. } => bytes <= MAX_WINDOW_FILE,
                    Action::FetchRange { ahead, .. } => ahead && bytes > 0,
                    _ => false,
                };
                if is_telling {
                    self.depth.finished(now, took);
                    self.adapt(took.as_secs_f64());
                }
            }
            _ => {}
        }
        self.in_flight.remove(&key(action))?.stream
    }

    pub fn note_miss(&mut self) {
        self.beside_miss = FETCHES_BESIDE_A_MISS;
    }

    fn adapt(&mut self, took: f64) {
        let queueing = if self.beside_miss > 0 { QUEUEING_BESIDE_MISSES } else { QUEUEING };
        self.beside_miss = self.beside_miss.saturating_sub(1);
        let latency = self.latency.map_or(took, |mean| mean + (took - mean) / 32.0);
        self.latency = Some(latency);
        self.best_latency = self.best_latency.min(latency).max(1e-4);
        if latency <= queueing * self.best_latency {
            self.limit += 0.5;
        } else if self.limit > MIN_LIMIT {
            self.limit -= 0.5;
        } else {
            // Not our queue: the source, or the size of the files, has changed.
            self.best_latency *= 1.02;
        }
        self.limit = self.limit.min(self.depth.get().into());
    }
}
