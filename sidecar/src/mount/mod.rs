//! The supervisor that holds the FUSE descriptor, and the server that it starts.
//!
//! The mount lives as long as the descriptor does. So while the supervisor starts a new server in place of
//! one that died, readers only wait.

mod attach;
mod detach;
pub mod guard;
mod handover;
pub mod keeper;
pub mod namespace;
pub mod preflight;
mod server;
mod supervisor;

pub use attach::attach;
pub use detach::{detach, unmount_if_ours};
pub use handover::Handover;
pub use server::serve;
pub use supervisor::supervise;
