//! The file system's promises, on real mounts. One binary, because linking is slow.

mod access;
mod bounds;
mod cache_faults;
mod changes;
mod demo;
mod handles;
mod model;
mod names;
mod prefetch;
mod remount;
mod restarts;
mod semantics;
mod slowfs;
mod source_faults;
mod writes;
