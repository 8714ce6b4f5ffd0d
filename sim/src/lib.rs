//! Replays a trace against a model of the NAS, in virtual time.
//!
//! A trace is read into a `Recording`, whose waits are taken out to leave a [`Job`]; a job can also be made
//! up from a [`Description`]. [`replay`] runs it with the daemon's own predictor, or with a baseline.

pub mod cli;
mod export;
mod import;
mod job;
mod nas;
mod policy;
mod recording;
mod replay;
mod report;
mod results;
mod scenario;
mod shared_cache;
mod table;
mod tune;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

pub use job::{Description, Job, Loader, Timing};
pub use nas::Nas;
pub use policy::Policy;
pub use replay::{Setup, replay};
pub use results::{Epoch, Run, Stream};
pub use scenario::{CacheSize, Scenario};
pub use shared_cache::SharedCache;

type Micros = u64;

fn micros(duration: Duration) -> Micros {
    Micros::try_from(duration.as_micros()).unwrap_or(Micros::MAX)
}

/// The value that `share` of the values are below. It reorders them.
fn quantile(values: &mut [u64], share: f64) -> Option<u64> {
    let last = values.len().checked_sub(1)?;
    Some(*values.select_nth_unstable((last as f64 * share).round() as usize).1)
}

fn shown(path: &Path) -> String {
    foreread_proto::text::printable(path.as_os_str().as_bytes())
}

/// "1 worker", "1,024 nodes".
fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", foreread_proto::units::format_count(count), if count == 1 { "" } else { "s" })
}
