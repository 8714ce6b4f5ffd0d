//! Lets units through at a rate, shared among the jobs that wait by start-time fair queueing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Party;
use super::line::{Bell, Lane, Line, is_turn, wake};

/// Time left unused is saved up to this much, which covers the lateness of a sleeping thread.
const BURST: Duration = Duration::from_millis(50);
/// Past this many jobs, those that are not waiting are forgotten.
const MAX_FLOWS: usize = 256;

/// The limit has been replaced.
#[derive(Debug, PartialEq, Eq)]
pub struct Closed;

pub struct Turnstile {
    per_second: u64,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    free_at: Option<Instant>,
    /// The `granted` of the job that passed last. One that was idle joins from here, with no credit.
    clock: u64,
    flows: BTreeMap<Party, Flow>,
    is_closed: bool,
}

#[derive(Default)]
struct Flow {
    granted: u64,
    line: Line,
}

impl Queue {
    fn first(&self) -> Option<&Bell> {
        let firsts = self.flows.values().filter_map(|flow| Some((flow.granted, flow.line.first()?)));
        firsts.min_by_key(|&(granted, _)| granted).map(|(_, bell)| bell)
    }
}

impl Turnstile {
    pub fn new(per_second: u64) -> Turnstile {
        Turnstile { per_second: per_second.max(1), queue: Mutex::default() }
    }

    pub(super) fn pass(&self, party: Party, lane: Lane, units: u64) -> Result<(), Closed> {
        let mut queue = self.queue.lock();
        let clock = queue.clock;
        let flow = queue.flows.entry(party).or_default();
        flow.granted = flow.granted.max(clock);
        let bell = flow.line.join(lane);
        loop {
            match queue.free_at {
                _ if queue.is_closed => return Err(Closed),
                _ if !is_turn(queue.first(), &bell) => bell.wait(&mut queue),
                Some(free_at) if free_at > Instant::now() => _ = bell.wait_until(&mut queue, free_at),
                _ => break,
            }
        }
        let earliest = Instant::now().checked_sub(BURST).unwrap_or_else(Instant::now);
        let start = queue.free_at.map_or(earliest, |free_at| free_at.max(earliest));
        queue.free_at = Some(start + Duration::from_secs_f64(units as f64 / self.per_second as f64));

        let flow = queue.flows.entry(party).or_default();
        flow.line.leave(lane);
        let clock = flow.granted;
        flow.granted += units;
        queue.clock = clock;
        let has_room = queue.flows.len() <= MAX_FLOWS;
        queue.flows.retain(|_, flow| !flow.line.is_empty() || (has_room && flow.granted > clock));
        wake(queue.first());
        Ok(())
    }

    pub fn close(&self) {
        let mut queue = self.queue.lock();
        queue.is_closed = true;
        queue.flows.values().for_each(|flow| flow.line.wake_all());
    }
}
