//! `foreread mount`, and the server process behind it.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use foreread_volume::steer::{Snapshot, Steer};
use sd_notify::NotifyState;

use super::{background, verdict, wording};
use crate::cache_dir::budget::Account;
use crate::control;
use crate::control::report::Report;
use crate::mount::{self, preflight};
use crate::settings::live::Live;
use crate::settings::{Launch, Options, Place, Scope, reload};

pub const SETTINGS_HELP: &str = "Each option is also a variable (FOREREAD_CACHE_SIZE=50G) and a key of the config \
    file (cache-size = \"50G\"). A flag wins over a variable, and a variable over the file.";

#[derive(Args)]
#[command(after_help = SETTINGS_HELP)]
pub struct MountArgs {
    /// The slow directory, usually on a NAS mount
    source: PathBuf,
    /// An empty or new directory, where jobs will read [default: SOURCE itself, which needs root]
    mountpoint: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Return once the mount is ready, and log to foreread.log in the cache directory
    #[arg(long)]
    daemon: bool,
}

impl MountArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let place = self.mountpoint.as_deref().map_or(Place::OverSource(Scope::Machine), Place::At);
        let mut launch = Launch::resolve(&self.source, place, self.options)?;
        let lock = preflight::prepare(&mut launch, false)?;
        if self.daemon {
            return background::start_daemon(&launch, lock);
        }
        mount::supervise(&launch, &lock, || {
            if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
                tracing::warn!("cannot tell systemd that the mount is ready: {error}; check NOTIFY_SOCKET");
            }
        })
    }
}

pub fn serve() -> anyhow::Result<()> {
    let (launch, account) = (Launch::inherited()?, OnceCell::new());
    let config = &launch.config;
    let on_start = |steer: Arc<dyn Steer>| {
        let live = Arc::new(Live::new(config.clone(), steer.clone()));
        let complaint = reload::follow(&launch, live.clone());
        if launch.has_default_cache {
            let account =
                account.get_or_init(|| Account::new(&config.cache_dir, &config.source, steer.clone()));
            let live = Some(live).filter(|_| launch.is_sized_by_budget());
            account.clone().follow(move |bytes| live.iter().for_each(|live| live.set_allowance(bytes)))?;
        }
        control::start(&launch, steer, complaint)
    };
    let on_end = |last: Snapshot| {
        account.get().inspect(|account| account.close());
        if launch.logs_summary {
            log_summary(&Report::new(config, &last));
        }
    };
    mount::serve(config, on_start, on_end)
}

fn log_summary(report: &Report) {
    let status = &report.status;
    tracing::info!("unmounted {} after {}", status.mountpoint, wording::seconds(status.uptime_seconds));
    tracing::info!("source: {}; cache: {}", wording::traffic(status), wording::cache(status));
    verdict::summary(report, None).iter().for_each(|line| tracing::info!("{line}"));
}
