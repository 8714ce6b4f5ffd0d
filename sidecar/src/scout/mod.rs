//! The daemon's side of the scout, the Python module that tells a mount which files a job is about to open.
//! `docs/scout.md` says what it does inside the job.

mod install;
mod message;
mod receive;

pub use install::prepare;
pub use message::REQUEST;
pub use receive::{Mount, receive};
