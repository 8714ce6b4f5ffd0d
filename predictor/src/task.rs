//! Costly work that the predictor hands to its caller.

use std::time::Duration;

/// A slice of a search: a few tens of milliseconds on one core. Tasks may run in parallel, and a search is
/// cancelled by handing out no more of its slices.
#[derive(Debug)]
pub struct Task {}

/// What a [`Task`] found. Feed it to [`crate::Engine::answer`].
#[derive(Debug)]
pub struct Answer {}

impl Task {
    /// What it takes on a typical core. The simulator charges this as virtual time.
    pub fn cost(&self) -> Duration {
        Duration::ZERO
    }

    pub fn run(self) -> Answer {
        Answer {}
    }
}
