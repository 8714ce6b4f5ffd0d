//! The mount that a user's runs on one source share.
//!
//! Slurm and systemd kill a job's whole cgroup, and an ordinary user cannot leave it. So no process can be
//! the mount's owner. Instead each run has a *member* process, which holds all of the mount's descriptors. One
//! member, the *leader*, runs the server. If it dies another takes its place, while readers wait.
//!
//! Nothing of this is on a disk. Members find each other by an abstract socket, and count each other by locks on a
//! file in memory, so however they end they leave nothing stale.

mod anchor;
mod leader;
mod lease;
mod member;
mod rendezvous;
mod reply;
mod roster;
mod share;
mod suspension;
pub mod view;

pub use lease::Lease;
pub use member::attend;
pub use reply::NoNamespace;
