//! What `foreread run` says about its job: a warning while it runs, and the verdict at its end.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use foreread_host::mount_table::MountEntry;
use foreread_host::paths::shown;

use super::advice::is_notable;
use super::bypass::Watch;
use super::verdict;
use super::wording::seconds;
use crate::control::client::Client;
use crate::control::observer::bypass_problem;
use crate::control::report::Report;

/// The kernel tells a mount of a close after the fact, and a read's wait is counted at its close.
const LAST_CLOSES: Duration = Duration::from_millis(200);

pub struct JobMonitor {
    mounts: Vec<Observed>,
    watch: Option<Watch>,
    began: Instant,
}

struct Observed {
    mount: MountEntry,
    /// An error if the mount is another user's.
    start: anyhow::Result<Report>,
}

impl JobMonitor {
    /// Call it just before the job starts.
    pub fn new(mounts: Vec<MountEntry>) -> JobMonitor {
        let observe = |mount| {
            let start = Client::connect(&mount).and_then(|mut client| client.report());
            Observed { mount, start }
        };
        JobMonitor { mounts: mounts.into_iter().map(observe).collect(), watch: None, began: Instant::now() }
    }

    /// Reads past the mounts are told to the first.
    pub fn watch(&mut self, job: u32) {
        let Some(first) = self.mounts.first() else { return };
        let (mount, source, mut is_news) = (first.mount.clone(), first.bare_source(), true);
        let tell = move |file: &Path| {
            if std::mem::take(&mut is_news) {
                tracing::warn!("{}", problem(file, source.as_deref(), &mount));
            }
            let _ = Client::connect(&mount).and_then(|mut client| client.note_bypass(file));
        };
        self.watch = Watch::start(job, first.bare_source(), tell).ok();
    }

    /// Call it once the job has ended, while the mounts are still there. `is_alone` tells whether the mount at a
    /// path has served no other job.
    pub fn print_verdict(self, is_alone: impl Fn(&Path) -> bool) {
        let elapsed = seconds(self.began.elapsed().as_secs_f64());
        let mut bypassed = self.watch.and_then(Watch::finish);
        if !tracing::enabled!(tracing::Level::INFO) {
            return;
        }
        let _ = writeln!(io::stderr(), "foreread: the job ran for {elapsed}");
        let has_several = self.mounts.len() > 1;
        for observed in self.mounts {
            let point = observed.mount.point.clone();
            let label = if has_several { format!("{}: ", shown(&point)) } else { String::new() };
            let verdict = observed.verdict(bypassed.take(), !is_alone(&point));
            for line in verdict.unwrap_or_else(|error| vec![format!("no figures: {error:#}")]) {
                let _ = writeln!(io::stderr(), "foreread: {label}{line}");
            }
        }
    }
}

impl Observed {
    /// The source, unless the mount lies over it.
    fn bare_source(&self) -> Option<PathBuf> {
        let status = &self.start.as_ref().ok()?.status;
        (status.source != status.mountpoint).then(|| PathBuf::from(&status.source))
    }

    fn verdict(self, bypassed: Option<PathBuf>, is_shared: bool) -> anyhow::Result<Vec<String>> {
        let bypass = bypassed.map(|file| problem(&file, self.bare_source().as_deref(), &self.mount));
        let start = self.start?;
        let mut client = Client::connect(&self.mount)?;
        let mut report = final_report(&mut client, start.status.open_handles)?;
        let mut lines = Vec::new();
        if report.status.restarts == start.status.restarts {
            report.subtract(&start);
        } else {
            let covered = seconds(report.status.uptime_seconds);
            lines.push(format!("the server was restarted, so these figures cover only the last {covered}"));
        }
        let problems = &mut report.status.problems;
        problems.extend(bypass.filter(|bypass| !problems.contains(bypass)));

        let own = if is_shared && !report.status.pids_hidden { client.end_run().ok() } else { None };
        if is_shared && own.is_none() {
            lines.push("these figures include other jobs on the mount".into());
        }
        let is_idle =
            report.usage.opens == 0 && report.status.totals.unwrap_or_default().source_bytes_read == 0;
        let other_waits = report.usage.metadata_wait_seconds + report.usage.call_wait_seconds();
        let has_trouble = report.usage.write_wait_seconds > 0.0
            || is_notable(&report.status, other_waits)
            || !report.status.problems.is_empty();
        if is_idle && !has_trouble && lines.is_empty() {
            return Ok(vec![format!("the job read no file in {}", shown(&self.mount.point))]);
        }
        lines.extend(verdict::summary(&report, own.as_ref()));
        Ok(lines)
    }
}

fn problem(file: &Path, bare_source: Option<&Path>, mount: &MountEntry) -> String {
    bypass_problem(file, bare_source.unwrap_or(&mount.point), &mount.point)
}

fn final_report(client: &mut Client, handles_before: u64) -> anyhow::Result<Report> {
    let deadline = Instant::now() + LAST_CLOSES;
    loop {
        let report = client.report()?;
        if report.status.open_handles <= handles_before || Instant::now() >= deadline {
            return Ok(report);
        }
        thread::sleep(LAST_CLOSES / 20);
    }
}
