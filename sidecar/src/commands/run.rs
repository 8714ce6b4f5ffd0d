//! `foreread run`: a mount for as long as one command needs it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::FalseyValueParser;
use foreread_host::mount_table::{MountEntry, MountTable};
use foreread_host::paths::{resolve, shown};

use super::job_monitor::JobMonitor;
use super::mount::SETTINGS_HELP;
use super::unmapped_groups::GroupWarning;
use super::{USAGE, suggest};
use crate::control::client::Client;
use crate::job::{self, Job};
use crate::mount::preflight;
use crate::settings::{self, Launch, Options, Place, Scope};
use crate::shared_mount::{Lease, NoNamespace, view};
use crate::{cache_dir, scout};

pub const NO_SEPARATOR: &str =
    "`run` found no command; put `--` before it, as in `foreread run /mnt/nas -- python train.py`";

/// How long `run` waits for processes that outlive the command, such as a loader's workers and `tee`.
const LAST_PROCESSES: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Args)]
#[command(after_help = SETTINGS_HELP)]
pub struct RunArgs {
    /// The slow directory, usually on a NAS mount. Without it, the network mounts are listed
    source: Option<PathBuf>,
    /// An empty or new directory, where the job will read [default: SOURCE itself, for this command alone]
    mountpoint: Option<PathBuf>,
    /// A further source, as on another NAS, to cache at its own path. It may be given several times
    #[arg(long, value_name = "DIR", conflicts_with = "mountpoint")]
    also: Vec<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Keep the scout out of the job. The order is then inferred from the opens alone
    #[arg(long, env = "FOREREAD_NO_SCOUT", value_parser = FalseyValueParser::new())]
    no_scout: bool,
    /// The command and its arguments. Its exit status becomes this one's
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl RunArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Some(source) = &self.source else {
            return suggest::sources().map(|()| USAGE.into());
        };
        let (mut leases, points) = self.mount_all(source)?;
        let group_warning = GroupWarning::for_command(&self.command);
        let has_user_namespace = view::enter(&mut leases)?;
        if self.mountpoint.is_none() {
            points.iter().try_for_each(|point| view::enter_again_if_within(point))?;
        }
        let status = self.run_job(leases, &points)?;
        if has_user_namespace {
            group_warning.give(status);
        }
        Ok(job::end_like(status))
    }

    /// Also returns where the job will see each mount, those that were there already included.
    fn mount_all(&self, first: &Path) -> anyhow::Result<(Vec<Lease>, Vec<PathBuf>)> {
        let place = self.mountpoint.as_deref().map_or(Place::OverSource(Scope::Job), Place::At);
        let (mut leases, mut points) = (Vec::new(), Vec::<PathBuf>::new());
        for (index, source) in apart(first, &self.also)?.iter().enumerate() {
            if points.iter().any(|point| source.starts_with(point)) {
                continue;
            }
            if self.mountpoint.is_none()
                && let Some(mount) = existing_mount(source)?
            {
                if index == 0 {
                    check_view(&mount, self.options.clone())?;
                }
                points.push(source.clone());
                continue;
            }
            let mut launch = Launch::resolve(source, place, self.options.clone())?;
            if index > 0 && !launch.has_default_cache {
                cache_dir::adopt(&launch.config.cache_dir)?;
            }
            launch.make_part(index, 1 + self.also.len());
            let lease = Lease::take(&launch, &mut std::io::stderr()).map_err(|error| {
                match error.is::<NoNamespace>() {
                    true => suggest::two_paths(source, &error),
                    false => error,
                }
            })?;
            points.push(lease.point().to_owned());
            leases.push(lease);
        }
        Ok((leases, points))
    }

    fn run_job(&self, mut leases: Vec<Lease>, points: &[PathBuf]) -> anyhow::Result<ExitStatus> {
        let mounts = MountTable::read()?;
        let entries =
            points.iter().map(|point| mounts.holding(point).filter(|entry| entry.is_foreread()).cloned());
        let entries: Vec<_> =
            entries.collect::<Option<_>>().context("the mount ended before the job began")?;
        let mut monitor = JobMonitor::new(entries);

        let held: Vec<_> = leases.iter().map(Lease::descriptor).collect();
        let (scouted, mut scout_files) = (Vec::from_iter(points.iter().map(PathBuf::as_path)), None);
        let mut job = Job::start(&self.command, &held, |command| {
            if !self.no_scout {
                scout_files =
                    scout::prepare(command, &scouted).inspect_err(|error| tracing::warn!("{error:#}")).ok();
            }
        })?;
        let _ = std::env::set_current_dir("/");
        leases.iter_mut().for_each(|lease| drop(lease.follow_log()));
        monitor.watch(job.root());
        let status = job.wait()?;

        let is_alone =
            |point: &Path| leases.iter().any(|lease| lease.point() == point && !lease.was_shared());
        if job.has_begun() {
            monitor.print_verdict(is_alone);
        }
        let_go(leases, &mut job);
        Ok(status)
    }
}

/// Ends each lease that no process of the job needs. The others last until its last process has ended.
fn let_go(mut leases: Vec<Lease>, job: &mut Job) {
    let deadline = Instant::now() + LAST_PROCESSES;
    while !leases.is_empty() && job.has_processes() {
        if Instant::now() > deadline {
            return leases.into_iter().for_each(Lease::leave_to_job);
        }
        leases.retain_mut(|lease| !lease.try_uncover());
        std::thread::sleep(LOOK_INTERVAL);
    }
}

/// The sources, resolved.
fn apart(first: &Path, others: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let mut sources = Vec::<PathBuf>::new();
    for given in std::iter::once(first).chain(others.iter().map(PathBuf::as_path)) {
        let source = resolve(given).with_context(|| format!("cannot find '{}'", shown(given)))?;
        if let Some(inner) =
            sources.iter().find(|earlier| **earlier != source && earlier.starts_with(&source))
        {
            anyhow::bail!(
                "the source {} is inside {}; name only the outer one",
                shown(inner),
                shown(&source)
            );
        }
        sources.push(source);
    }
    Ok(sources)
}

/// A running mount keeps its own settings. Only a view changes what the job sees, so only that must agree.
fn check_view(mount: &MountEntry, flags: Options) -> anyhow::Result<()> {
    let Some(view) = settings::frozen_view(flags)? else { return Ok(()) };
    let served = Client::connect(mount)
        .and_then(|mut client| client.report())
        .ok()
        .and_then(|report| report.status.frozen);
    ensure!(
        served == Some(shown(&view)),
        "{} is a foreread mount already, so --frozen would have no effect; mount it with {}, or leave the setting out",
        shown(&mount.point),
        shown(&view)
    );
    Ok(())
}

/// Without `--`, clap takes the command's words for paths and flags, and complains of those.
pub fn lacks_separator(words: impl Iterator<Item = OsString>) -> bool {
    let mut words = words.skip(1);
    words.next().is_some_and(|verb| verb == "run") && words.all(|word| word != "--")
}

/// The foreread mount that `source` is in already.
fn existing_mount(source: &Path) -> anyhow::Result<Option<MountEntry>> {
    let mounts = MountTable::read()?;
    let Some(entry) = mounts.holding(source).filter(|entry| entry.is_foreread()) else { return Ok(None) };
    let point = shown(&entry.point);
    ensure!(
        !preflight::is_dead(&entry.point),
        "the mount at {point} has no server; mount it again, or run `foreread unmount` on it"
    );
    preflight::check_source(source)?;
    tracing::info!("{point} is a foreread mount already, and keeps its own settings");
    Ok(Some(entry.clone()))
}
