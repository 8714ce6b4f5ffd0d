//! The `sim`, `trace` and `tune` commands.

use std::path::PathBuf;

/// Replay a job against a model of the NAS
#[derive(Debug, clap::Args)]
pub struct SimArgs {
    trace: Option<PathBuf>,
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

impl SimArgs {
    pub fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("not written yet")
    }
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
