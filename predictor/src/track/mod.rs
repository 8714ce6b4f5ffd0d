//! Following a job through a known sequence of files.

mod chains;
mod deal;
mod feed;
mod partial;
mod pass;
mod places;
mod sequence;
mod ties;

pub use feed::{Feed, Passed, RangeBytes};
pub use partial::Sublist;
pub use pass::{Pass, Sighting, Source, State, Trial};
pub use sequence::{HOLE, Sequence};
