//! The hunt for the order behind some opens.
#![allow(unused_variables)]

use std::time::Duration;

use super::Order;

/// One reader's first opens of an epoch, as indices into the list, immediate repeats removed.
#[derive(Clone, Debug, Default)]
pub struct ReaderOpens {
    /// 0 where pids are hidden: the opens of all readers are then mixed in one list.
    pub thread: u32,
    pub indices: Vec<u32>,
    /// For each open, how long the reader had been busy elsewhere since its last, waits for the source aside.
    pub pauses: Vec<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub n: u32,
    /// In ascending thread order.
    pub readers: Vec<ReaderOpens>,
    /// Known from an earlier epoch or run.
    pub batch_size: Option<u32>,
    /// Orders that this dataset had before, the latest first. They and their neighbours are tried first.
    pub earlier: Vec<Order>,
    pub hinted_seeds: Vec<u64>,
}

/// A hunt for the order behind some evidence, cheapest guesses first, cut into slices.
#[derive(Debug)]
pub struct Search {}

/// A few tens of milliseconds of a search. It is `Send`, and shares nothing with other slices.
#[derive(Debug)]
pub struct Slice {}

#[derive(Debug)]
pub struct SliceResult {}

impl Search {
    pub fn new(evidence: Evidence) -> Search {
        Search {}
    }

    /// Takes later evidence of the same epoch. Work already done is repeated only where that can help.
    pub fn update(&mut self, evidence: Evidence) {}

    /// What the next slice's stage costs in all on one core, so that the caller can put the cheap stages of
    /// every list first and skip those that cannot pay. `None` while there is nothing to try.
    pub fn next_stage_cost(&self) -> Option<Duration> {
        None
    }

    pub fn next_slice(&mut self) -> Option<Slice> {
        None
    }

    /// Takes a slice's result, and returns the order if it explains the evidence far beyond chance.
    pub fn finish(&mut self, result: SliceResult) -> Option<Order> {
        None
    }

    /// For `status`: "sweeping all torch seeds, 41%".
    pub fn describe(&self) -> String {
        String::new()
    }
}

impl Slice {
    pub fn cost(&self) -> Duration {
        Duration::ZERO
    }

    pub fn run(self) -> SliceResult {
        SliceResult {}
    }
}
