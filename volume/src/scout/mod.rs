//! Takes the messages of the scout, which tells a mount what a job is about to read.
//! `docs/scout.md` says what it does inside the job.

mod message;
mod receive;

pub use message::REQUEST;
pub use receive::{Mount, receive};
