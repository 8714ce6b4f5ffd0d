//! Keeps a trace's ids dense. Tables are indexed by id, so one high id would cost as much as millions of names.

use std::collections::HashMap;

use foreread_predictor::FileId;

/// Ids below this stay as they are.
const KEPT: u32 = 1 << 16;

#[derive(Default)]
pub(super) struct Ids(HashMap<u32, u32>);

impl Ids {
    /// Higher ids are numbered in the order that they first appear.
    pub fn dense(&mut self, id: u32) -> FileId {
        if id < KEPT {
            return FileId(id);
        }
        let next = KEPT + self.0.len() as u32;
        FileId(*self.0.entry(id).or_insert(next))
    }
}
