//! `foreread status`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use foreread_host::mount_table::MountTable;

use super::advice::advice;
use super::{verdict, wording};
use crate::control::client::Client;
use crate::control::report::Report;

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
        let report = Client::connect(&mount)?.report()?;
        let mut out = io::stdout().lock();
        match self.json {
            true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
            false => write_text(&mut out, &report)?,
        }
        Ok(())
    }
}

fn write_text(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let status = &report.status;
    let passthrough = if status.passthrough { "on" } else { "off" };
    let mut row = |label: &str, text: &str| writeln!(out, "{label:<8} {text}");
    row("Mount", &format!("{}, passthrough {passthrough}", wording::heading(status)))?;
    status.frozen.iter().try_for_each(|view| row("Frozen", view))?;
    verdict::figures(report).into_iter().try_for_each(|(label, text)| row(label, &text))?;
    row("Source", &wording::source(status))?;
    row("Cache", &format!("{}, in {}", wording::cache(status), status.cache_dir))?;
    row("Memory", &wording::memory(status))?;
    for stream in &status.streams {
        row("Job", &wording::dataset(stream))?;
        row("", &stream.sentence)?;
        row("", &wording::epoch(stream))?;
        wording::earlier_epochs(report, stream).map_or(Ok(()), |text| row("", &text))?;
        wording::why_slow(stream).map_or(Ok(()), |cause| row("Slow", cause))?;
    }
    wording::remarks(status).into_iter().try_for_each(|(label, text)| row(label, text))?;
    advice(report).map_or(Ok(()), |advice| row("Advice", &advice))
}
