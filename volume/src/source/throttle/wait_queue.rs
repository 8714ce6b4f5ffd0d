//! The threads of one tenant that wait for their turn.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Condvar;

/// The lanes alternate. A reader's miss then never waits out a whole lookahead, and a prefetch that another
/// reader has joined is never put off for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Demand,
    Ahead,
}

/// Each thread has its own, so that a turn wakes one thread and not hundreds.
pub type Waker = Arc<Condvar>;

#[derive(Default)]
pub struct WaitQueue {
    lanes: [VecDeque<Waker>; 2],
    next_lane: usize,
}

impl WaitQueue {
    pub fn push(&mut self, lane: Lane) -> Waker {
        let waker = Waker::default();
        self.lanes[lane as usize].push_back(waker.clone());
        waker
    }

    pub fn first(&self) -> Option<&Waker> {
        self.lanes[self.next_lane].front().or(self.lanes[1 - self.next_lane].front())
    }

    pub fn is_empty(&self) -> bool {
        self.first().is_none()
    }

    /// Removes the waiter that `first` returns.
    pub fn pop(&mut self) {
        let lane = if self.lanes[self.next_lane].is_empty() { 1 - self.next_lane } else { self.next_lane };
        self.lanes[lane].pop_front();
        self.next_lane = 1 - lane;
    }

    pub fn wake_all(&self) {
        self.lanes.iter().flatten().for_each(|waker| _ = waker.notify_one());
    }
}

pub fn is_first(first: Option<&Waker>, waker: &Waker) -> bool {
    first.is_some_and(|first| Arc::ptr_eq(first, waker))
}
