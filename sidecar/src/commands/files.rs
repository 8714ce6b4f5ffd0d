//! `warm`, `pin`, `unpin`, `evict` and `refresh`: one operation on the files at and below some paths.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use clap::Args;
use foreread_host::mount_table::{MountEntry, MountTable};
use foreread_proto::control::{Operation, Progress};
use foreread_proto::units::{format_count, format_size};
use indicatif::{ProgressBar, ProgressStyle};

use super::lists::PathList;
use super::wording::{counted, percent};
use crate::control::client::Client;

#[derive(Args)]
pub struct Selection {
    /// Files or directories in a mount. With --from-file, one directory that the list starts from
    #[arg(value_name = "PATH", required_unless_present = "from_file")]
    paths: Vec<PathBuf>,
    /// Take the paths from a list or a manifest, or from stdin with -
    #[arg(long, value_name = "FILE")]
    from_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct WarmArgs {
    #[command(flatten)]
    selection: Selection,
    /// Only report how much is cached. The exit status is 0 if all of it is
    #[arg(long)]
    check: bool,
}

impl WarmArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        self.selection.apply(if self.check { Operation::Check } else { Operation::Warm })
    }
}

impl Selection {
    pub fn apply(self, operation: Operation) -> anyhow::Result<ExitCode> {
        let mounts = MountTable::read()?;
        let complete = match &self.from_file {
            Some(file) => self.apply_to_list(operation, file, &mounts)?,
            None => {
                let mut complete = true;
                for (mount, paths) in self.by_mount(&mounts)? {
                    complete &= report(operation, &send(operation, &mount, paths)?);
                }
                complete
            }
        };
        Ok(if complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn apply_to_list(&self, operation: Operation, file: &Path, mounts: &MountTable) -> anyhow::Result<bool> {
        ensure!(
            self.paths.len() <= 1,
            "with --from-file, give at most the directory that the list starts from"
        );
        let (mount, given) = self.paths.first().map(|path| mounts.find(path)).transpose()?.unzip();
        let list = PathList::read(file, given.as_deref())?;
        let mount = mount.map_or_else(|| list.mount(mounts), Ok)?;
        let source = PathBuf::from(Client::connect(&mount)?.status()?.source);
        let result = send(operation, &mount, list.paths(&mount, &source)?)?;
        let complete = report(operation, &result);
        if result.failures > 0
            && let Some(missing) = list.first_missing(&mount, &source)
        {
            let _ = writeln!(io::stderr(), "foreread: {missing}");
        }
        Ok(complete)
    }

    fn by_mount(&self, mounts: &MountTable) -> anyhow::Result<Vec<(MountEntry, Vec<PathBuf>)>> {
        let mut groups: Vec<(MountEntry, Vec<PathBuf>)> = Vec::new();
        for path in &self.paths {
            let (mount, path) = mounts.find(path)?;
            let inner = mount.inner_path(&path);
            match groups.iter_mut().find(|(known, _)| *known == mount) {
                Some((_, paths)) => paths.extend(inner),
                None => groups.push((mount, inner.into_iter().collect())),
            }
        }
        Ok(groups)
    }
}

fn send(operation: Operation, mount: &MountEntry, paths: Vec<PathBuf>) -> anyhow::Result<Progress> {
    let bar = progress_bar()?;
    let result = Client::connect(mount)?.apply(operation, paths, |progress| {
        bar.set_length(progress.files_total);
        bar.set_position(progress.files_done);
        bar.set_message(format_size(progress.bytes_done));
    });
    bar.finish_and_clear();
    result
}

/// It draws only on a terminal.
fn progress_bar() -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} files, {msg}, ETA {eta}")?;
    Ok(ProgressBar::no_length().with_style(style))
}

/// Prints the result, and returns whether all went as asked. That holds even if nobody reads the output.
fn report(operation: Operation, result: &Progress) -> bool {
    let succeeded = counted(result.files_done, "file");
    // A path that was not found is no part of the total, but was asked for all the same.
    let asked = result.files_total.max(result.files_cached.saturating_add(result.failures));
    let cached = format!(
        "{} of {} ({}), {}",
        format_count(result.files_cached),
        counted(asked, "file"),
        percent(result.files_cached, asked),
        format_size(result.bytes_cached)
    );
    let line = match operation {
        Operation::Warm | Operation::Check => format!("cached: {cached}"),
        Operation::Pin => format!("pinned: {cached}"),
        Operation::Unpin => format!("unpinned: {succeeded}"),
        Operation::Evict => format!("evicted: {succeeded}"),
        Operation::Refresh | Operation::Unspecified => format!("refreshed: {succeeded}"),
    };
    let _ = writeln!(io::stdout(), "{line}");

    let mut complaints: Vec<String> =
        result.errors.iter().map(|error| format!("{}: {}", display_root(&error.path), error.cause)).collect();
    let untold = result.failures.saturating_sub(result.errors.len() as u64);
    if untold > 0 {
        complaints.push(format!("and {}", counted(untold, "more failure")));
    }
    let left_out = result.files_total.saturating_sub(result.files_cached);
    if matches!(operation, Operation::Warm | Operation::Pin) && left_out > result.failures {
        complaints
            .push("not all of it fits; raise --cache-size, unpin other files, or free the cache disk".into());
    }
    for complaint in &complaints {
        let _ = writeln!(io::stderr(), "foreread: {complaint}");
    }
    complaints.is_empty() && (operation != Operation::Check || left_out == 0)
}

fn display_root(path: &str) -> &str {
    if path.is_empty() { "." } else { path }
}
