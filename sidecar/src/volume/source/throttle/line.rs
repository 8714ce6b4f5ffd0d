//! The threads of one job that wait for their turn.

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
pub type Bell = Arc<Condvar>;

#[derive(Default)]
pub struct Line {
    lanes: [VecDeque<Bell>; 2],
    next: usize,
}

impl Line {
    pub fn join(&mut self, lane: Lane) -> Bell {
        let bell = Bell::default();
        self.lanes[lane as usize].push_back(bell.clone());
        bell
    }

    pub fn first(&self) -> Option<&Bell> {
        self.lanes[self.next].front().or(self.lanes[1 - self.next].front())
    }

    pub fn is_empty(&self) -> bool {
        self.first().is_none()
    }

    /// For the first in line, which is in `lane`.
    pub fn leave(&mut self, lane: Lane) {
        self.lanes[lane as usize].pop_front();
        self.next = 1 - lane as usize;
    }

    pub fn wake_all(&self) {
        self.lanes.iter().flatten().for_each(|bell| _ = bell.notify_one());
    }
}

pub fn is_turn(first: Option<&Bell>, bell: &Bell) -> bool {
    first.is_some_and(|first| Arc::ptr_eq(first, bell))
}

pub fn wake(first: Option<&Bell>) {
    first.into_iter().for_each(|bell| _ = bell.notify_one());
}
