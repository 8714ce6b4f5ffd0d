//! The engine as a whole, driven by made-up jobs in virtual time.

mod cache;
mod datasets;
mod jobs;
mod lists;
mod loader;
mod mount;
mod properties;
mod ranges;
mod scouts;
mod usage;
mod vouching;

use mount::{Counts, Mount};

#[track_caller]
fn assert_misses(mount: &Mount, counts: Counts, at_most: u64) {
    assert!(counts.misses <= at_most, "more than {at_most} misses: {counts:?}\n{}", mount.sentences());
}

#[track_caller]
fn assert_says(mount: &Mount, words: &str) {
    assert!(mount.sentences().contains(words), "\"{words}\" is not in:\n{}", mount.sentences());
}
