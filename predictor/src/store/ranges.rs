//! Room for parts of files: pages in the RAM window, and segments of sparse copies on disk.
//!
//! Segments are granted in the order that they are first wanted, and then stay. A shuffled job reads each part of a
//! file as often as any other, so any fixed share of it gives that share of hits, and is written only once.

use std::ops::Range;

use super::queue::{End, Entry};
use super::{Owner, Store};
use crate::tree::MAX_IDS;
use crate::{Extent, FileId, Placement, Tier, Victims, disk_cost};

/// The unit in which a sparse copy is given room.
pub const SEGMENT: u64 = 4 << 20;
/// Sparse copies leave this part of the disk free. A copy is evicted whole, and a few small files must not cause that.
const HEADROOM_PARTS: u64 = 64;

impl Store {
    /// Shields the range's pages until [`Store::release_range`]. Returns the parts to fetch, each of which must be
    /// ended by [`Store::end_fetch`], or `None` if there is no room.
    pub fn claim_range(&mut self, extent: Extent) -> Option<Vec<Extent>> {
        if self.pages.cost(extent) > self.spare_memory() {
            return None;
        }
        let absent = self.pages.claim(extent);
        self.shrink_window();
        Some(absent)
    }

    pub fn release_range(&mut self, extent: Extent) {
        self.pages.release(extent);
    }

    /// Has the pages of a claimed range outlast others, once they are idle.
    pub fn mark_index(&mut self, extent: Extent) {
        self.pages.mark_index(extent);
    }

    /// Makes room for the pages between two ranges, so that one fetch can bring both. False if there is none.
    pub fn bridge(&mut self, gap: Extent) -> bool {
        let has_room = self.pages.cost(gap) <= self.spare_memory();
        if has_room {
            self.pages.begin_fetch(gap);
            self.shrink_window();
        }
        has_room
    }

    pub fn end_fetch(&mut self, extent: Extent, has_arrived: bool) {
        self.pages.end_fetch(extent, has_arrived);
    }

    /// What a claim of the range would add to the claimed bytes.
    pub fn range_cost(&self, extent: Extent) -> u64 {
        self.pages.cost(extent)
    }

    pub fn is_arriving(&self, extent: Extent) -> bool {
        self.pages.is_arriving(extent)
    }

    pub fn take_released(&mut self) -> Vec<Extent> {
        self.pages.take_released()
    }

    /// Whether the file is held, and not as a sparse copy.
    pub fn holds_whole(&self, file: FileId) -> bool {
        self.holds(file) && !self.segments.contains_key(&file)
    }

    /// The room that the file has on disk.
    pub fn room_of(&self, file: FileId) -> u64 {
        self.entry(file).filter(|entry| entry.tier == Tier::Disk).map_or(0, |entry| entry.bytes)
    }

    /// Whether the file's copy on disk has room for the range.
    pub fn has_room_for(&self, extent: Extent) -> bool {
        match self.segments.get(&extent.file) {
            Some(granted) => extent.blocks(SEGMENT).all(|segment| granted.contains(&segment)),
            None => self.entry(extent.file).is_some_and(|entry| entry.tier == Tier::Disk),
        }
    }

    /// How much more the sparse copies of `owner` can have, without replacing any of its files.
    pub fn room_for_segments(&self, owner: Owner, cost: u64) -> u64 {
        self.spare_disk(owner, cost, false).saturating_sub(self.disk_budget / HEADROOM_PARTS)
    }

    /// Grants the range room in the sparse copy of a file of `size` bytes, if its stream has any left.
    pub fn place_range(&mut self, extent: Extent, size: Option<u64>) -> Placement {
        let (file, extent) = (extent.file, extent.within(size));
        let mut evict = Victims::new();
        if self.has_room_for(extent) {
            return Placement { tier: Some(Tier::Disk), evict };
        }
        let owner = self.owner(file);
        let is_too_long = extent.len > self.disk_budget;
        if extent.len == 0 || is_too_long || self.holds_whole(file) || file.0 >= MAX_IDS {
            return Placement::default();
        }
        let wanted = self.new_segments(extent);
        let bytes: u64 = wanted.iter().map(|&segment| segment_bytes(file, segment, size)).sum();
        let cost = disk_cost(bytes);
        // The claim keeps the copy from making way for its own growth.
        self.claim(file, owner);
        let has_room = cost <= self.room_for_segments(owner, cost)
            && self.free_disk(owner, cost + self.disk_budget / HEADROOM_PARTS, false, &mut evict);
        if has_room {
            self.grow(file, &wanted, bytes);
        }
        self.update(file, End::Newest, |state, _| state.claims = state.claims.saturating_sub(1));
        Placement { tier: has_room.then_some(Tier::Disk), evict }
    }

    /// As [`Store::place_range`], for the plan's own fetch. What must make way goes with the next evictions.
    pub fn plan_range(&mut self, extent: Extent, size: Option<u64>) -> Tier {
        let placement = self.place_range(extent, size);
        self.evictions.extend(placement.evict);
        placement.tier.unwrap_or(Tier::Memory)
    }

    /// A sparse copy with these ranges is on disk from an earlier run.
    pub fn restore_ranges(&mut self, file: FileId, ranges: &[Range<u64>], size: Option<u64>) {
        self.forget(file);
        for range in ranges {
            let extent = Extent::new(file, range.clone()).within(size);
            if file.0 >= MAX_IDS || self.room_of(file).saturating_add(extent.len) > self.disk_budget {
                return self.evict(file);
            }
            let segments = self.new_segments(extent);
            let bytes = segments.iter().map(|&segment| segment_bytes(file, segment, size)).sum();
            self.grow(file, &segments, bytes);
        }
        self.shrink();
    }

    /// Has the caller drop the file's copy.
    pub fn evict(&mut self, file: FileId) {
        self.forget(file);
        self.evictions.push(file);
    }

    fn new_segments(&self, extent: Extent) -> Vec<u64> {
        let granted = self.segments.get(&extent.file);
        let is_new = |segment: &u64| granted.is_none_or(|granted| !granted.contains(segment));
        extent.blocks(SEGMENT).filter(is_new).collect()
    }

    fn grow(&mut self, file: FileId, segments: &[u64], bytes: u64) {
        if !self.holds(file) {
            self.insert(Entry::new(file, 0, Tier::Disk, 0));
        }
        self.segments.entry(file).or_default().extend(segments);
        self.update(file, End::Newest, |_, entry| {
            if let Some(entry) = entry {
                entry.bytes += bytes;
            }
        });
    }
}

/// A file's last segment is short.
fn segment_bytes(file: FileId, segment: u64, size: Option<u64>) -> u64 {
    Extent { file, offset: segment * SEGMENT, len: SEGMENT }.within(size).len
}
