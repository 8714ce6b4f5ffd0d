//! The file system's promises, on real mounts. One binary, because linking is slow.

mod slowfs;
