//! Costly work that the predictor hands to its caller.

use std::time::Duration;

use crate::order::{Slice, SliceResult};

/// A slice of a search: a few tens of milliseconds on one core. Tasks may run in parallel, and a search is
/// cancelled by handing out no more of its slices.
#[derive(Debug)]
pub struct Task {
    pub(crate) stream: u64,
    pub(crate) search: u64,
    pub(crate) slice: Slice,
}

/// What a [`Task`] found. Feed it to [`crate::Engine::answer`].
#[derive(Debug)]
pub struct Answer {
    pub(crate) stream: u64,
    pub(crate) search: u64,
    pub(crate) result: SliceResult,
}

impl Task {
    /// What it takes on a typical core. The simulator charges this as virtual time.
    pub fn cost(&self) -> Duration {
        self.slice.cost()
    }

    pub fn run(self) -> Answer {
        Answer { stream: self.stream, search: self.search, result: self.slice.run() }
    }
}
