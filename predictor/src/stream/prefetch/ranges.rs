//! Turns the ranges that a stream's orders name into fetches, within its share of RAM.

use std::collections::VecDeque;

use crate::store::{Owner, Store};
use crate::stream::recognise::Scouted;
use crate::track::RangeBytes;
use crate::world::World;
use crate::{Action, Extent, PIECE, UserId};

/// So many ranges are claimed together, and those among them that lie close are fetched as one.
const BATCH: usize = 64;
/// Fetching this much that nobody wants costs less than a request does.
const MAX_GAP: u64 = 64 << 10;

#[derive(Default)]
pub struct Ranges {
    /// The stream's RAM for ranges.
    pub share: u64,
    /// Their pages have room, and count as on their way.
    to_fetch: VecDeque<Extent>,
}

impl Ranges {
    /// Claims a batch of ranges if the last is under way. `claimed` hears of each.
    pub fn top_up(&mut self, world: &mut World, scouted: &mut Scouted, mut claimed: impl FnMut(Extent)) {
        if !self.to_fetch.is_empty() {
            return;
        }
        let mut feeds = scouted.range_feeds(world.now);
        // What is left holds the pages between ranges, and the last claim of each kind, which may overshoot.
        let sixteenth = self.share / feeds.len().max(1) as u64 / 16;
        let most = RangeBytes { planned: 10 * sixteenth, early: 5 * sixteenth };
        let mut absent = Vec::new();
        while absent.len() < BATCH {
            feeds.sort_by_key(|feed| feed.range_bytes.planned);
            let store = &mut world.store;
            let urgent = feeds.iter_mut().find_map(|feed| feed.claim_urgent(most, store));
            let next = urgent.or_else(|| feeds.iter_mut().find_map(|feed| feed.claim_range(most, store)));
            let Some((range, parts)) = next else { break };
            claimed(range);
            absent.extend(parts);
        }
        self.to_fetch = merge(absent, world).into();
    }

    pub fn next_action(&mut self, world: &mut World, owner: Owner, user: UserId) -> Option<Action> {
        let extent = self.to_fetch.pop_front()?;
        world.store.assign(extent.file, owner);
        let tier = world.store.plan_range(extent, world.tree.size(extent.file));
        Some(Action::FetchRange { extent, user, tier, ahead: true })
    }

    pub fn cancel(&mut self, store: &mut Store) {
        for extent in self.to_fetch.drain(..) {
            store.end_fetch(extent, false);
        }
    }
}

/// Joins ranges that lie close, and keeps the most urgent first. A gap is never longer than the range after it, so
/// at least half of what is fetched is wanted.
fn merge(ranges: Vec<Extent>, world: &mut World) -> Vec<Extent> {
    let mut by_place: Vec<(Extent, usize)> = ranges.into_iter().zip(0..).collect();
    by_place.sort_unstable();
    let mut merged: Vec<(Extent, usize)> = Vec::new();
    for (range, rank) in by_place {
        if let Some((last, last_rank)) = merged.last_mut()
            && (last.file, last.offset / PIECE) == (range.file, range.offset / PIECE)
            && let gap = Extent::new(range.file, last.end()..range.offset)
            && gap.len <= MAX_GAP.min(range.len)
            && world.store.bridge(gap)
        {
            last.len = range.end() - last.offset;
            *last_rank = rank.min(*last_rank);
        } else {
            merged.push((range, rank));
        }
    }
    merged.sort_unstable_by_key(|&(_, rank)| rank);
    merged.into_iter().map(|(range, _)| range).collect()
}
