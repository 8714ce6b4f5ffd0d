//! The ledger of ranges in RAM, page by page, since samples share pages: an index, or the edges of two records.
//!
//! A page stays while a sample claims it or a fetch is bringing it. After that it is idle, and the page that has been
//! idle for longest goes first. Index pages go last: a library that caches its index reads a page once in each process,
//! so the scout names it only once, and the last worker wants it much later.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::{Extent, FileId, PAGE};

#[derive(Default)]
struct Page {
    claims: u32,
    fetches: u32,
    /// It is here, or on its way. Otherwise its next claim fetches it.
    is_fetched: bool,
    is_index: bool,
    /// The entry of the idle queue that stands for it. Earlier ones no longer do.
    turn: u64,
}

impl Page {
    fn is_idle(&self) -> bool {
        self.claims == 0 && self.fetches == 0
    }
}

#[derive(Default)]
pub struct Pages {
    pages: HashMap<(FileId, u64), Page>,
    idle_pages: u64,
    /// Ranges in which pages became idle, each with its turn. The oldest first, and index pages in the second.
    idle: [VecDeque<(Extent, u64)>; 2],
    turns: u64,
    released: Vec<Extent>,
}

fn keys(extent: Extent) -> impl Iterator<Item = (FileId, u64)> {
    extent.blocks(PAGE).map(move |page| (extent.file, page))
}

/// Adds a page to a list of ranges, as part of the last if it follows that.
fn append(ranges: &mut Vec<Extent>, (file, page): (FileId, u64)) {
    match ranges.last_mut() {
        Some(last) if last.file == file && last.end() == page * PAGE => last.len += PAGE,
        _ => ranges.push(Extent { file, offset: page * PAGE, len: PAGE }),
    }
}

impl Pages {
    pub fn bytes(&self) -> u64 {
        self.pages.len() as u64 * PAGE
    }

    pub fn idle_bytes(&self) -> u64 {
        self.idle_pages * PAGE
    }

    /// The bytes of the range that nothing holds yet.
    pub fn cost(&self, extent: Extent) -> u64 {
        keys(extent).filter(|key| self.pages.get(key).is_none_or(Page::is_idle)).count() as u64 * PAGE
    }

    pub fn is_arriving(&self, extent: Extent) -> bool {
        keys(extent).any(|key| self.pages.get(&key).is_some_and(|page| page.fetches > 0))
    }

    fn hold(&mut self, key: (FileId, u64)) -> &mut Page {
        let was_idle = self.pages.get(&key).is_some_and(Page::is_idle);
        self.idle_pages -= u64::from(was_idle);
        self.pages.entry(key).or_default()
    }

    /// Returns the parts to fetch. Each must be ended by [`Pages::end_fetch`].
    pub fn claim(&mut self, extent: Extent) -> Vec<Extent> {
        let mut absent = Vec::new();
        for key in keys(extent) {
            let page = self.hold(key);
            page.claims += 1;
            if !page.is_fetched && page.fetches == 0 {
                (page.is_fetched, page.fetches) = (true, 1);
                append(&mut absent, key);
            }
        }
        absent
    }

    /// The pages must be claimed.
    pub fn mark_index(&mut self, extent: Extent) {
        for key in keys(extent) {
            self.pages.entry(key).and_modify(|page| page.is_index = true);
        }
    }

    /// A fetch brings these pages too, though no sample claims them.
    pub fn begin_fetch(&mut self, extent: Extent) {
        for key in keys(extent) {
            let page = self.hold(key);
            page.is_fetched = true;
            page.fetches += 1;
        }
    }

    pub fn end_fetch(&mut self, extent: Extent, has_arrived: bool) {
        self.loosen(extent, |page| {
            page.is_fetched = has_arrived;
            page.fetches = page.fetches.saturating_sub(1);
        });
    }

    pub fn release(&mut self, extent: Extent) {
        self.loosen(extent, |page| page.claims = page.claims.saturating_sub(1));
    }

    fn loosen(&mut self, extent: Extent, change: impl Fn(&mut Page)) {
        self.turns += 1;
        let mut has_idled = [false; 2];
        for key in keys(extent) {
            let Some(page) = self.pages.get_mut(&key).filter(|page| !page.is_idle()) else { continue };
            change(page);
            if page.is_idle() {
                page.turn = self.turns;
                self.idle_pages += 1;
                has_idled[usize::from(page.is_index)] = true;
            }
        }
        for (queue, _) in self.idle.iter_mut().zip(has_idled).filter(|&(_, has_idled)| has_idled) {
            queue.push_back((extent, self.turns));
            // Where all pages fit, no eviction ever takes the outdated entries.
            if queue.len() > 2 * self.pages.len() + 1024 {
                let is_current =
                    |key, turn| self.pages.get(&key).is_some_and(|page: &Page| page.turn == turn);
                queue.retain(|&(extent, turn)| keys(extent).any(|key| is_current(key, turn)));
            }
        }
    }

    /// Gives up the range that is next in line. False if there is none.
    pub fn evict(&mut self) -> bool {
        let is_index = self.idle[0].is_empty();
        let Some((extent, turn)) = self.idle[usize::from(is_index)].pop_front() else { return false };
        let is_due = |page: &Page| page.is_idle() && page.turn == turn && page.is_index == is_index;
        for key in keys(extent) {
            if self.pages.get(&key).is_some_and(is_due) {
                self.pages.remove(&key);
                self.idle_pages -= 1;
                append(&mut self.released, key);
            }
        }
        true
    }

    pub fn take_released(&mut self) -> Vec<Extent> {
        std::mem::take(&mut self.released)
    }
}
