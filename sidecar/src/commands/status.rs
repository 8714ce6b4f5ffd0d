//! `foreread status`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use foreread_proto::control::Status;

use super::wording;
use crate::control::client::Client;
use crate::mount_table::MountTable;

#[derive(Args)]
pub struct StatusArgs {
    /// The mount point, or any path in the mount
    mountpoint: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl StatusArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let (mount, _) = MountTable::read()?.find(&self.mountpoint)?;
        let status = Client::connect(&mount)?.status()?;
        let mut out = io::stdout().lock();
        match self.json {
            true => writeln!(out, "{}", serde_json::to_string_pretty(&status)?)?,
            false => write_text(&mut out, &status)?,
        }
        Ok(())
    }
}

fn write_text(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let passthrough = if status.passthrough { "on" } else { "off" };
    let mut row = |label: &str, text: &str| writeln!(out, "{label:<8} {text}");
    row("Mount", &format!("{}, passthrough {passthrough}", wording::heading(status)))?;
    row("Reads", &wording::reads(status))?;
    row("Source", &wording::source(status))?;
    row("Cache", &format!("{}, in {}", wording::cache(status), status.cache_dir))?;
    row("Memory", &wording::memory(status))?;
    for stream in &status.streams {
        row("Job", &wording::dataset(stream))?;
        row("", &stream.sentence)?;
        row("", &wording::epoch(stream))?;
        wording::why_slow(stream).map_or(Ok(()), |advice| row("Slow", advice))?;
    }
    wording::remarks(status).into_iter().try_for_each(|(label, text)| row(label, text))
}
