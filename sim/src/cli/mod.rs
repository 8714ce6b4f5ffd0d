//! The `sim`, `trace` and `tune` commands.

mod model;
mod sim;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use sim::SimArgs;

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn warn(file: &Path, warnings: &[String]) {
    for warning in warnings {
        let _ = writeln!(io::stderr(), "warning: {}: {warning}", crate::shown(file));
    }
}

/// Import or inspect a trace
#[derive(Debug, clap::Args)]
pub struct TraceArgs {
    trace: Option<PathBuf>,
}

/// Find the smallest cache and the settings that reach a target speed
#[derive(Debug, clap::Args)]
pub struct TuneArgs {
    trace: Option<PathBuf>,
}

impl TraceArgs {
    pub fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("not written yet")
    }
}

impl TuneArgs {
    pub fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("not written yet")
    }
}
