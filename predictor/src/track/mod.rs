//! Following a job through a known sequence of files.

mod chains;
mod deal;
mod pass;
mod sequence;

pub use pass::{Pass, Sighting, Source, State, Trial};
pub use sequence::Sequence;
