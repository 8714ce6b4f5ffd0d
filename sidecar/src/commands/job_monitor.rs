//! What `foreread run` says about its job: a warning while it runs, and the verdict at its end.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use foreread_host::mount_table::MountEntry;
use foreread_host::paths::shown;

use super::bypass::Watch;
use super::verdict;
use super::wording::seconds;
use crate::control::client::Client;
use crate::control::report::Report;
use crate::control::status::bypass_problem;

/// The kernel tells a mount of a close after the fact, and a read's wait is counted at its close.
const LAST_CLOSES: Duration = Duration::from_millis(200);

pub struct JobMonitor {
    mount: MountEntry,
    /// Other jobs may be reading through the mount.
    is_shared: bool,
    /// An error if the mount is another user's.
    start: anyhow::Result<Report>,
    watch: Option<Watch>,
}

impl JobMonitor {
    /// Call it just before the job starts.
    pub fn new(mount: MountEntry, is_shared: bool) -> JobMonitor {
        let start = Client::connect(&mount).and_then(|mut client| client.report());
        JobMonitor { mount, is_shared, start, watch: None }
    }

    /// The source, unless the mount lies over it.
    fn bare_source(&self) -> Option<PathBuf> {
        let status = &self.start.as_ref().ok()?.status;
        (status.source != status.mountpoint).then(|| PathBuf::from(&status.source))
    }

    pub fn watch(&mut self, job: u32) {
        let (mount, source, mut is_news) = (self.mount.clone(), self.bare_source(), true);
        let tell = move |file: &Path| {
            if std::mem::take(&mut is_news) {
                tracing::warn!("{}", problem(file, source.as_deref(), &mount));
            }
            let _ = Client::connect(&mount).and_then(|mut client| client.note_bypass(file));
        };
        self.watch = Watch::start(job, self.bare_source(), tell).ok();
    }

    /// Call it once the job has ended, while the mount is still there.
    pub fn print_verdict(mut self) {
        let bypassed = self.watch.take().and_then(Watch::finish);
        let bypass = bypassed.map(|file| problem(&file, self.bare_source().as_deref(), &self.mount));
        if !tracing::enabled!(tracing::Level::INFO) {
            return;
        }
        let lines = self.verdict(bypass).unwrap_or_else(|error| vec![format!("no figures: {error:#}")]);
        for line in lines {
            let _ = writeln!(io::stderr(), "foreread: {line}");
        }
    }

    fn verdict(self, bypass: Option<String>) -> anyhow::Result<Vec<String>> {
        let start = self.start?;
        let mut report = final_report(&self.mount, start.status.open_handles)?;
        let is_restarted = report.status.restarts != start.status.restarts;
        if !is_restarted {
            report.subtract(&start);
        }
        let problems = &mut report.status.problems;
        problems.extend(bypass.filter(|bypass| !problems.contains(bypass)));

        let elapsed = seconds(report.status.uptime_seconds);
        let mut lines = vec![match (is_restarted, self.is_shared) {
            (true, _) => format!("the server was restarted, so these figures cover only the last {elapsed}"),
            (false, true) => {
                format!("the job ran for {elapsed}; these figures include other jobs on the mount")
            }
            (false, false) => format!("the job ran for {elapsed}"),
        }];
        lines.extend(verdict::summary(&report));
        let Some(usage) = &report.usage else { return Ok(lines) };
        if verdict::advice(&report).is_none() && report.status.problems.is_empty() {
            lines.push(match usage.reads {
                0 if !is_restarted => {
                    format!(
                        "advice: the job read no file in {}; check the paths that it uses",
                        shown(&self.mount.point)
                    )
                }
                _ => "advice: nothing to change".into(),
            });
        }
        Ok(lines)
    }
}

fn problem(file: &Path, bare_source: Option<&Path>, mount: &MountEntry) -> String {
    bypass_problem(file, bare_source.unwrap_or(&mount.point), &mount.point)
}

fn final_report(mount: &MountEntry, handles_before: u64) -> anyhow::Result<Report> {
    let (mut client, deadline) = (Client::connect(mount)?, Instant::now() + LAST_CLOSES);
    loop {
        let report = client.report()?;
        if report.status.open_handles <= handles_before || Instant::now() >= deadline {
            return Ok(report);
        }
        thread::sleep(LAST_CLOSES / 20);
    }
}
