//! The supervisor that holds the FUSE descriptor, and the server that it starts.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::bail;

use crate::config::Config;
use crate::steer::{Snapshot, Steer};

pub fn supervise(_: &Config, _: &dyn Fn() -> Command, _: impl FnOnce()) -> anyhow::Result<()> {
    bail!("this build cannot mount yet")
}

pub fn serve(_: &Config, _: impl FnOnce(Arc<dyn Steer>) -> anyhow::Result<()>) -> anyhow::Result<Snapshot> {
    bail!("this build cannot mount yet")
}

pub fn detach(_: &Path, _: bool) -> anyhow::Result<()> {
    bail!("this build cannot mount yet")
}
