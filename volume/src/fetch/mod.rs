//! Brings bytes from the source into the store. Readers, the plan and commands all go through it, so they share each
//! fetch. Small and large files take one path, whose unit is a range of bytes.

mod access_times;
mod files;
mod flights;
mod keeper;
mod kept_open;
mod planned;
mod prefetch;
mod ranges;
mod read_ahead;
mod rows;

pub use access_times::AccessTimes;
pub use files::{Checked, Files};
pub use keeper::{Destination, Keeper};
pub use kept_open::KeptOpen;
pub use planned::Planned;
pub use prefetch::Prefetch;
pub use ranges::{Ranges, Span, Transfer};
pub use read_ahead::ReadAhead;
pub use rows::Rows;
