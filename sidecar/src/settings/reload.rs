//! Follows the config file while the mount runs.
//!
//! Editors and Kubernetes replace a file rather than write to it, so the watch is on directories: the one
//! that holds the name, and the one that the name leads to. Any change there causes a fresh read.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Context;
use foreread_host::paths::shown;
use foreread_volume::config::Config;
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;

use super::live::Live;
use super::{Launch, sizes};

/// Lets a writer that has truncated the file finish, and bounds the work that a busy directory causes.
const SETTLE: Duration = Duration::from_millis(200);

/// Why the config file is not wholly in force, if it is not.
pub type Complaint = Arc<Mutex<Option<String>>>;

struct Follower {
    launch: Launch,
    path: PathBuf,
    in_force: Config,
    live: Arc<Live>,
    complaint: Complaint,
}

/// A mount goes on without live reload rather than fail for want of it.
pub fn follow(launch: &Launch, live: Arc<Live>) -> Complaint {
    let complaint = Complaint::default();
    // A pipe, as from `--config <(...)`, can be read only once.
    let is_pipe = |path: &PathBuf| path.starts_with("/dev/fd") || path.exists() && !path.is_file();
    let Some(path) = launch.config_file.clone().filter(|path| !is_pipe(path)) else { return complaint };
    let in_force = launch.config.clone();
    let follower = Follower { launch: launch.clone(), path, in_force, live, complaint: complaint.clone() };
    if let Err(error) = follower.start() {
        let text = format!("{error:#}; raise fs.inotify.max_user_instances, or remount to change settings");
        tracing::warn!("{text}");
        *complaint.lock() = Some(text);
    }
    complaint
}

impl Follower {
    fn start(mut self) -> anyhow::Result<()> {
        let (wake, woken) = mpsc::sync_channel(1);
        let changes = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let on_event = move |_| wake.try_send(()).unwrap_or_default();
        let mut watcher =
            RecommendedWatcher::new(on_event, changes).context("cannot watch the config file")?;
        self.watch(&mut watcher).context("cannot watch the config file")?;
        // A restarted server starts from the settings of the mount's first moment.
        self.reload();
        thread::Builder::new().name("reload".into()).spawn(move || {
            while woken.recv().is_ok() {
                thread::sleep(SETTLE);
                woken.try_recv().unwrap_or_default();
                if let Err(error) = self.watch(&mut watcher) {
                    tracing::debug!("cannot watch the config file: {error}");
                }
                self.reload();
            }
        })?;
        Ok(())
    }

    fn watch(&self, watcher: &mut RecommendedWatcher) -> notify::Result<()> {
        let target = fs::canonicalize(&self.path).ok();
        let names = [Some(self.path.as_path()), target.as_deref()];
        let mut directories = names.into_iter().flatten().filter_map(Path::parent);
        directories.try_for_each(|directory| watcher.watch(directory, RecursiveMode::NonRecursive))
    }

    fn reload(&mut self) {
        let complaint = match self.launch.reread(&self.path) {
            Ok(wanted) => self.apply(wanted),
            Err(error) => Some(format!("{error:#}; the old settings stay")),
        };
        let earlier = std::mem::replace(&mut *self.complaint.lock(), complaint.clone());
        if let Some(text) = complaint.filter(|text| Some(text) != earlier.as_ref()) {
            tracing::warn!("{text}");
        }
    }

    fn apply(&mut self, wanted: Config) -> Option<String> {
        let Config { cache_size, limits, tuning, .. } = wanted.clone();
        let next = Config { cache_size, limits, tuning, ..self.in_force.clone() };
        if next != self.in_force {
            sizes::warn_of_unlikely(&next);
            self.live.set_config(next.clone());
            self.in_force = next;
            tracing::info!("reloaded {}", shown(&self.path));
        }
        (wanted != self.in_force).then(|| {
            format!(
                "{} changes more than limits, cache-size and tuning; remount to apply the rest",
                shown(&self.path)
            )
        })
    }
}
