//! Serves the scout's reads and page faults, and notes which bytes of a mount they touch.

pub mod descriptors;
pub mod files;
pub mod pager;
mod rereads;
pub mod touches;
