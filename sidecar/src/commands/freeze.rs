//! `foreread freeze`: records a view of a dataset, or lists how the dataset differs from one.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Args;
use foreread_frozen::{self as frozen, Difference, Entry, Numbering, View, Walk, WalkProgress};
use foreread_host::mount_table::MountTable;
use foreread_host::paths::{resolve, shown};
use foreread_proto::text::printable;
use foreread_proto::units::{format_count, format_size};
use indicatif::{ProgressBar, ProgressStyle};

use super::wording::counted;
use crate::mount::preflight;

/// Ultralytics replaces its `labels.cache` when that is out of date, and could not if it were frozen.
const CACHES: &[u8] = b"*.cache";
/// As in `diff`, where 1 says that there are differences.
const TROUBLE: u8 = 2;

#[derive(Args)]
pub struct FreezeArgs {
    /// The dataset's directory, as it will be given to `mount` or `run`
    source: PathBuf,
    /// Write the view to this file
    #[arg(long, short, value_name = "FILE", required_unless_present = "check")]
    output: Option<PathBuf>,
    /// List what differs from the view in this file. Exits with 1 if anything does, and with 2 on an error
    #[arg(long, value_name = "FILE", conflicts_with_all = ["output", "exclude", "include_caches"])]
    check: Option<PathBuf>,
    /// Leave out the files and directories whose name matches this shell pattern. May be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<OsString>,
    /// Freeze names that end in .cache too. Jobs can then no longer replace them
    #[arg(long)]
    include_caches: bool,
}

struct WalkBar(ProgressBar);

impl WalkProgress for WalkBar {
    fn listed(&self, names: u64) {
        self.0.inc_length(names);
    }

    fn examined_one(&self) {
        self.0.inc(1);
    }
}

impl FreezeArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Some(file) = &self.check else { return self.freeze().map(|()| ExitCode::SUCCESS) };
        Ok(check(&self.source, file).unwrap_or_else(|error| {
            let _ = writeln!(io::stderr(), "foreread: {error:#}");
            TROUBLE.into()
        }))
    }

    fn freeze(self) -> anyhow::Result<()> {
        let source = find_source(&self.source)?;
        let output = resolve(&self.output.context("give --output FILE, or --check FILE")?)?;
        let mut excluded: Vec<Vec<u8>> = self.exclude.into_iter().map(OsString::into_vec).collect();
        for pattern in &excluded {
            ensure!(
                !pattern.contains(&b'/'),
                "--exclude {} would match nothing, as it is tried on names and not on paths; leave out the slash",
                printable(pattern)
            );
        }
        excluded.extend((!self.include_caches).then(|| CACHES.into()));
        frozen::check_output(&output)?;
        let view = walk(&source, &excluded, &output)?;
        frozen::save(&view, &output)?;

        let numbering = Numbering::of(&view, &source);
        let (mut files, mut bytes, mut fragile) = (0, 0u64, 0);
        for file in view.entries().filter(Entry::is_file) {
            (files, bytes) = (files + 1, bytes.saturating_add(file.attr().size));
            fragile += u64::from(numbering.needs_fleeting_number(&file));
        }
        if fragile > 0 {
            tracing::warn!(
                "{} with times in whole seconds will count as changed wherever the source gives other inode \
                 numbers; try `foreread freeze --check` on another node",
                counted(fragile, "file")
            );
        }
        let (files, bytes) = (counted(files, "file"), format_size(bytes));
        Ok(writeln!(io::stdout(), "froze {files} ({bytes}) in {}", shown(&output))?)
    }
}

fn find_source(source: &Path) -> anyhow::Result<PathBuf> {
    let source = resolve(source)?;
    preflight::check_source(&source)?;
    ensure!(
        !MountTable::read()?.holding(&source).is_some_and(|mount| mount.is_foreread()),
        "{} is in a foreread mount, which may show it as it once was; name the NAS's own path, or unmount first",
        shown(&source)
    );
    Ok(source)
}

/// The bar draws only on a terminal.
fn walk(source: &Path, excluded: &[Vec<u8>], view_file: &Path) -> anyhow::Result<View> {
    let style =
        ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} names found so far, {elapsed}")?;
    let progress = WalkBar(ProgressBar::new(0).with_style(style));
    let view = Walk { source, excluded, view_file, progress: &progress }.run();
    progress.0.finish_and_clear();
    view
}

fn check(source: &Path, file: &Path) -> anyhow::Result<ExitCode> {
    let (source, file) = (find_source(source)?, resolve(file)?);
    let (view, _) = frozen::load(&file)?;
    let now = walk(&source, &view.header.excluded, &file)?;
    let (mut out, mut written, mut counts) = (BufWriter::new(io::stdout().lock()), Ok(()), [0; 3]);
    frozen::compare(&view, &now, Numbering::of(&view, &source), |path, difference| {
        let (kind, line) = match difference {
            Difference::Added => (0, format!("added\t{}", printable(path))),
            Difference::Removed => (1, format!("removed\t{}", printable(path))),
            Difference::Changed(sign) => (2, format!("changed\t{}\t{sign}", printable(path))),
        };
        counts[kind] += 1;
        if written.is_ok() {
            written = writeln!(out, "{line}");
        }
    });
    // The status holds even if nobody reads the list to its end.
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        written => written.context("cannot write the list of differences")?,
    }
    let [added, removed, changed] = counts.map(format_count);
    let _ = writeln!(io::stderr(), "{added} added, {removed} removed, {changed} changed");
    Ok(if counts == [0; 3] { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
