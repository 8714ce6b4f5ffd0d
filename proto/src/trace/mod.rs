//! The trace: all that the predictor was told, so that a replay needs no access to the data.
//!
//! A trace is a zstd file. A skippable frame names the format and its version, and each flush adds a frame
//! with a checksum, so a crash loses only what was not flushed.
//! docs/internals/trace-format.md gives the layout.

mod ids;
mod reader;
#[cfg(test)]
mod tests;
mod wire;
mod writer;

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use foreread_predictor::{Event, Extent, FileId, Learned};

pub use reader::{Error, Reader};
pub use writer::Writer;

/// The newest version that this build reads, and the one that it writes.
pub const VERSION: u16 = 2;
/// Room for the columns of the largest manifest that the predictor takes.
pub const MAX_RECORD_BYTES: u64 = 640 << 20;
/// Decompressed. An open and its close take about 30 bytes, so this is past what a replay can hold.
pub const MAX_TRACE_BYTES: u64 = 16 << 30;

/// The head of a zstd skippable frame of 16 bytes, and all of those but the version.
const MAGIC: &[u8; 22] = b"\x50\x2a\x4d\x18\x10\0\0\0foreread trace";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub started_unix_ns: u64,
    pub source: PathBuf,
    pub cache_bytes: u64,
    pub memory_bytes: u64,
    /// `None`: indefinite.
    pub metadata_ttl: Option<Duration>,
    /// Otherwise it covers only the files that the plan vouches for.
    pub ttl_covers_all_files: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Event(Event),
    /// A file was opened and read on the source, for a reader that waited (`demand`) or ahead of one.
    Fetched {
        file: FileId,
        bytes: u64,
        took: Duration,
        demand: bool,
    },
    /// One read of the source brought a range, or all of a small file.
    FetchedRange {
        extent: Extent,
        took: Duration,
    },
    /// These ranges of a file were on the cache disk from an earlier run.
    RestoredRanges {
        file: FileId,
        ranges: Vec<Range<u64>>,
    },
    /// A file was on the cache disk from an earlier run.
    Restored {
        file: FileId,
        bytes: u64,
        pinned: bool,
    },
    /// What the predictor was given from an earlier run.
    Learned(Learned),
    /// This many records were lost here, because the recorder could not keep up.
    Dropped(u64),
    /// A reader looked up a name that does not exist. On a bare NAS that costs a round trip.
    Missing {
        thread: u32,
    },
    /// A reader's reads skipped ahead in the file this often, as `numpy.fromfile` does to find its end. On a
    /// bare NAS each skip costs a round trip.
    Skipped {
        file: FileId,
        skips: u64,
    },
    /// The trace was not recorded by a mount. Unless it is `timed`, its times say nothing.
    Imported {
        timed: bool,
    },
}
