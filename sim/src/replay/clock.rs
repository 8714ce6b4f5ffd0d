//! Virtual time, and the timers that move it on.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use foreread_predictor::Time;

use crate::Micros;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The job is between phases, and has something to tell or is about to start.
    BeforePhase,
    /// This event of the script comes now, unless a batch has needed it already.
    Scripted {
        event: u32,
    },
    FileUsed {
        worker: u32,
    },
    OwnStepDone {
        worker: u32,
    },
    StepDone,
    /// The request's round trips before its data are over.
    Opened {
        request: u32,
    },
    ChunkSent {
        request: u32,
    },
    Received {
        request: u32,
    },
    Searched {
        node: u32,
        task: u32,
    },
    /// The node has had news since its plan was last drawn up.
    Rested {
        node: u32,
    },
    Wake {
        node: u32,
    },
}

/// A time, and then the count of timers set, which breaks ties.
type Due = u128;

#[derive(Default)]
pub struct Clock {
    pub now: Micros,
    /// Timers of these kinds are nearly always set in the order that they run out, and so need no heap.
    lines: [VecDeque<(Due, Timer)>; 3],
    others: BinaryHeap<Reverse<(Due, Timer)>>,
    set: u64,
}

impl Clock {
    pub fn time(&self) -> Time {
        Time::from_micros(self.now)
    }

    #[inline(always)]
    pub fn after(&mut self, delay: Micros, timer: Timer) {
        self.set += 1;
        let due = Due::from(self.now.saturating_add(delay)) << 64 | Due::from(self.set);
        let line = match timer {
            Timer::Opened { .. } => Some(&mut self.lines[0]),
            Timer::Received { .. } => Some(&mut self.lines[1]),
            Timer::FileUsed { .. } => Some(&mut self.lines[2]),
            _ => None,
        };
        match line.filter(|line| line.back().is_none_or(|last| last.0 < due)) {
            Some(line) => line.push_back((due, timer)),
            None => self.others.push(Reverse((due, timer))),
        }
    }

    #[inline]
    pub fn advance(&mut self) -> Option<Timer> {
        let (mut soonest, mut from) = (self.others.peek().map_or(Due::MAX, |other| other.0.0), None);
        for line in &mut self.lines {
            if let Some(&(due, _)) = line.front().filter(|first| first.0 < soonest) {
                (soonest, from) = (due, Some(line));
            }
        }
        let (due, timer) = match from {
            Some(line) => line.pop_front()?,
            None => self.others.pop()?.0,
        };
        self.now = (due >> 64) as Micros;
        Some(timer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_of_every_kind_run_out_by_time_and_then_in_the_order_set() {
        let (mut clock, mut expected) = (Clock::default(), Vec::new());
        for id in 0..400 {
            let timer = match id % 7 {
                0 | 1 => Timer::Opened { request: id },
                2 => Timer::Received { request: id },
                3 | 4 => Timer::FileUsed { worker: id },
                _ => Timer::Wake { node: id },
            };
            let delay = Micros::from(id / 10 + id * 7919 % 13);
            clock.after(delay, timer);
            expected.push((delay, timer));
        }
        expected.sort_by_key(|&(at, _)| at);
        let ran: Vec<_> = std::iter::from_fn(|| clock.advance().map(|timer| (clock.now, timer))).collect();
        assert_eq!(ran, expected);
    }
}
