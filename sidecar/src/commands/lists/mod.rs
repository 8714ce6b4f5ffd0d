//! Lists that users give in a file or on stdin: paths for `warm` and `hint`, byte ranges, or a sampler's indices.

mod existence;
mod list;
mod paths;
mod ranges;
mod reading;
#[cfg(test)]
mod tests;

pub use self::list::read_indices;
pub use self::paths::PathList;
pub use self::ranges::RangeList;
