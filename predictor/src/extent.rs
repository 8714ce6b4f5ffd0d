//! A range of a file's bytes, and the units in which the plan deals with ranges.

use std::ops::Range;

use crate::FileId;

/// The unit in which ranges are fetched and held.
pub const PAGE: u64 = 4096;
/// No fetch of a range crosses a multiple of this, so none holds up the others for long.
pub const PIECE: u64 = 1 << 20;
/// No file is this long. Ranges are cut off here, so that no sum overflows.
const MAX_OFFSET: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Extent {
    pub file: FileId,
    pub offset: u64,
    pub len: u64,
}

impl Extent {
    pub fn new(file: FileId, bytes: Range<u64>) -> Extent {
        Extent { file, offset: bytes.start, len: bytes.end.saturating_sub(bytes.start) }
    }

    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.len)
    }

    pub fn overlaps(&self, other: &Extent) -> bool {
        self.file == other.file && self.offset < other.end() && other.offset < self.end()
    }

    pub fn contains(&self, other: &Extent) -> bool {
        self.file == other.file && self.offset <= other.offset && other.end() <= self.end()
    }

    /// The part that lies within a file of `size` bytes, if that is known.
    pub fn within(&self, size: Option<u64>) -> Extent {
        let end = self.end().min(size.unwrap_or(u64::MAX)).min(MAX_OFFSET);
        Extent::new(self.file, self.offset..end)
    }

    /// The numbers of the blocks of `block_size` bytes that it touches.
    pub fn blocks(&self, block_size: u64) -> Range<u64> {
        let Extent { offset, len, .. } = self.within(None);
        if len == 0 { 0..0 } else { offset / block_size..(offset + len).div_ceil(block_size) }
    }

    /// The pages that it touches, cut at each multiple of [`PIECE`].
    pub fn pieces(&self) -> impl Iterator<Item = Extent> + use<> {
        let (file, pages) = (self.file, self.blocks(PAGE));
        let (start, end) = (pages.start * PAGE, pages.end * PAGE);
        self.blocks(PIECE)
            .map(move |piece| Extent::new(file, start.max(piece * PIECE)..end.min((piece + 1) * PIECE)))
    }
}
