//! How many fetches it is worth having in flight.
//!
//! A job needs its rate times the source's latency. That product cannot be the limit, though: on a saturated
//! source each added fetch raises the latency, and the product would grow without end. So the depth moves a step
//! in each round of fetches, and the next round shows why fetches take as long as they do. If the latency
//! moved with the depth, they wait in our own queue, and the depth falls. It also falls if the plan
//! left some of it unused. Otherwise it rises.

use std::cmp::Ordering;
use std::time::Duration;

use crate::Time;

/// Enough for most jobs, so they never wait for the depth to grow. [`crate::fetches`] can go lower than this.
const START: u32 = 128;
const STEP: f64 = 1.25;
/// A step that changes the latency by this factor changes the throughput by under 9%.
const QUEUEING: f64 = 1.15;
/// Enough fetches for their mean latency to be steady.
const ROUND: u32 = 512;
/// At the best depth found, a round is this many times longer, so that trying its neighbours costs little.
const DWELL: u32 = 8;

pub struct Depth {
    max: u32,
    round: Round,
    /// The depth and the mean latency of the round before.
    previous: Option<(u32, f64)>,
}

#[derive(Default)]
struct Round {
    depth: u32,
    start: Time,
    length: u32,
    peak_in_flight: u32,
    fetches: u32,
    seconds: f64,
}

impl Depth {
    pub fn new(max: u32) -> Depth {
        Depth {
            max,
            round: Round { depth: max.min(START), length: ROUND, ..Round::default() },
            previous: None,
        }
    }

    pub fn get(&self) -> u32 {
        self.round.depth
    }

    pub fn started(&mut self, in_flight: u32) {
        self.round.peak_in_flight = self.round.peak_in_flight.max(in_flight);
    }

    pub fn finished(&mut self, now: Time, took: Duration) {
        let round = &mut self.round;
        // A fetch from before the round says nothing of this depth.
        if now.saturating_sub(took) >= round.start {
            round.fetches += 1;
            round.seconds += took.as_secs_f64();
        }
        if round.fetches >= round.length {
            self.end_round(now);
        }
    }

    fn end_round(&mut self, now: Time) {
        let Round { depth, peak_in_flight, fetches, seconds, .. } = self.round;
        let latency = seconds / f64::from(fetches);
        let (last_depth, last_latency) = self.previous.replace((depth, latency)).unwrap_or((depth, latency));
        let is_queueing = match depth.cmp(&last_depth) {
            Ordering::Greater => latency > last_latency * QUEUEING,
            Ordering::Less => last_latency > latency * QUEUEING,
            // The depth has rested at a bound, and can only learn more by leaving it.
            Ordering::Equal => depth == self.max,
        };
        let is_used = peak_in_flight >= depth;
        let step = if is_used && !is_queueing { STEP } else { 1.0 / STEP };
        let next = ((f64::from(depth) * step).round() as u32).max(START).min(self.max);
        let is_settled = is_used && (next == depth || (is_queueing && depth > last_depth));
        let length = ROUND.max(next).saturating_mul(if is_settled { DWELL } else { 1 });
        self.round = Round { depth: next, start: now, length, ..Round::default() };
    }
}
