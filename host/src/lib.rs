//! What foreread's other crates need of the machine: paths, mounts, processes, descriptors and counters.

pub mod counter;
pub mod mount_table;
pub mod passing;
pub mod paths;
pub mod processes;
pub mod source_identity;
pub mod stat;
