//! The network between client and server: it delays, holds or fails each request.
//!
//! The queues are bounded by the kernel, which has one request out for each waiting thread and a fixed number
//! in the background.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Behaviour, Counters};

#[derive(Clone, Copy)]
pub enum Trip {
    Lookup,
    Metadata,
    /// A directory's entries after the first batch.
    Listing,
    Open,
    Create,
    Read {
        offset: u64,
        bytes: u64,
    },
    Write {
        bytes: u64,
    },
    Copy {
        bytes: u64,
    },
    Sync,
    Lock,
}

/// Carries out a request, or reports the injected error that it is given.
type Work = Box<dyn FnOnce(io::Result<()>) + Send>;

pub struct Link {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    behaviour: Behaviour,
    counters: Counters,
    /// By arrival time, then by the number of the request.
    travelling: BTreeMap<(Instant, u64), (Trip, Work)>,
    held: Vec<(Trip, Work)>,
    listings_paused: bool,
    free_at: Instant,
    closed: bool,
}

impl Link {
    pub fn new(behaviour: Behaviour) -> Link {
        let state = State {
            behaviour,
            counters: Counters::default(),
            travelling: BTreeMap::new(),
            held: Vec::new(),
            listings_paused: false,
            free_at: Instant::now(),
            closed: false,
        };
        Link { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn behaviour(&self) -> Behaviour {
        self.state.lock().behaviour.clone()
    }

    pub fn set(&self, change: impl FnOnce(&mut Behaviour)) {
        change(&mut self.state.lock().behaviour);
        self.changed.notify_one();
    }

    pub fn pause_listings(&self, paused: bool) {
        self.state.lock().listings_paused = paused;
        self.changed.notify_one();
    }

    pub fn counters(&self) -> Counters {
        let state = self.state.lock();
        Counters { held: state.held.len() as u64, ..state.counters }
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    pub fn send(&self, trip: Trip, work: impl FnOnce(io::Result<()>) + Send + 'static) {
        let mut state = self.state.lock();
        state.counters.operations += 1;
        let now = Instant::now();
        let mut due = now;
        if let (Trip::Read { bytes, .. } | Trip::Write { bytes }, Some(rate)) =
            (trip, state.behaviour.bytes_per_second)
        {
            due = state.free_at.max(now) + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64);
            state.free_at = due;
        }
        due += state.behaviour.round_trip;
        if due == now {
            return arrive(&mut state, trip, Box::new(work));
        }
        let key = (due, state.counters.operations);
        let is_next = state.travelling.first_key_value().is_none_or(|(first, _)| key < *first);
        state.travelling.insert(key, (trip, Box::new(work)));
        if is_next {
            self.changed.notify_one();
        }
    }

    /// Carries out each request as it arrives, until the link is closed.
    pub fn deliver(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            if let Some(released) = state.held.iter().position(|(trip, _)| !state.holds(*trip)) {
                let (trip, work) = state.held.remove(released);
                arrive(&mut state, trip, work);
                continue;
            }
            match state.travelling.first_entry() {
                Some(first) if first.key().0 <= Instant::now() => {
                    let (trip, work) = first.remove();
                    arrive(&mut state, trip, work);
                }
                Some(first) => {
                    let due = first.key().0;
                    self.changed.wait_until(&mut state, due);
                }
                None => self.changed.wait(&mut state),
            }
        }
        // Requests hold descriptors of this thread's table, so they must not be dropped elsewhere.
        state.travelling.clear();
        state.held.clear();
    }
}

impl State {
    fn holds(&self, trip: Trip) -> bool {
        let paused = |end| self.behaviour.pause_reads_at.is_some_and(|at| end > at);
        self.behaviour.hang
            || matches!(trip, Trip::Read { offset, bytes } if paused(offset + bytes))
            || matches!(trip, Trip::Listing if self.listings_paused)
    }

    fn failure(&self, trip: Trip) -> Option<i32> {
        self.behaviour.fail_all.or(match trip {
            Trip::Read { .. } => self.behaviour.fail_reads,
            Trip::Write { .. } | Trip::Copy { .. } | Trip::Create => self.behaviour.fail_writes,
            Trip::Sync => self.behaviour.fail_syncs,
            Trip::Lock => self.behaviour.fail_locks,
            Trip::Lookup | Trip::Metadata | Trip::Listing | Trip::Open => None,
        })
    }
}

fn arrive(state: &mut MutexGuard<State>, trip: Trip, work: Work) {
    if state.holds(trip) {
        return state.held.push((trip, work));
    }
    let failure = state.failure(trip);
    match trip {
        _ if failure.is_some() => {}
        Trip::Open => state.counters.opens += 1,
        Trip::Lookup => state.counters.lookups += 1,
        Trip::Read { bytes, .. } => {
            state.counters.reads += 1;
            state.counters.bytes_read += bytes;
        }
        Trip::Copy { bytes } => state.counters.bytes_copied += bytes,
        Trip::Write { bytes } => state.counters.bytes_written += bytes,
        Trip::Metadata | Trip::Listing | Trip::Create | Trip::Sync | Trip::Lock => {}
    }
    let outcome = failure.map_or(Ok(()), |errno| Err(io::Error::from_raw_os_error(errno)));
    MutexGuard::unlocked(state, || work(outcome));
}
