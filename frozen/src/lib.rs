//! A frozen view of a dataset: its names, their order and their attributes, as `foreread freeze` found them.
//!
//! This module makes, stores and compares views. The volume serves one.

mod compare;
mod file;
mod format;
mod numbering;
#[cfg(test)]
mod tests;
mod view;
mod walk;

pub use compare::{Difference, compare};
pub use file::{check_output, load, map, save};
pub use numbering::Numbering;
pub use view::{Entry, View};
pub use walk::{Walk, WalkProgress};
