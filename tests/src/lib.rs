//! The harness of the whole-system tests: real mounts of the real binary, bounded in time.
//!
//! ```no_run
//! use foreread_tests::Site;
//!
//! let site = Site::remote();
//! site.put("a/file", b"bytes");
//! let mount = site.mount(&["--cache-size", "64MiB"]);
//! assert_eq!(mount.read("a/file"), b"bytes");
//! assert_eq!(mount.total("opens"), 1);
//! ```
//!
//! A [`Site`] and a [`Mount`] unmount and clean up when dropped, also in a failing test.

mod account;
mod binary;
mod data;
mod locker;
mod machine;
mod mapping;
mod mount;
mod site;
mod valkey;
mod wait;

pub use account::Account;
pub use binary::{binary, foreread, run, succeed};
pub use data::{KIB, LARGE, MIB, Random, SMALL, assert_same, bytes, errno, names, read_all, read_range};
pub use foreread_slowfs::{Behaviour, Nas};
pub use locker::{Family, Lock, Locker};
pub use machine::{LoopDisk, Tmpfs, User, fail_newer_calls, with_own_descriptors};
pub use mapping::Mapping;
pub use mount::{Mount, is_mounted, resident_memory};
pub use site::{DIRECTORY_NAME, Site, both_ways};
pub use valkey::{Valkey, free_port};
pub use wait::{PATIENCE, eventually, unfinished};
