//! The life of a `foreread mount`.

use std::fs::File;
use std::sync::Arc;

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use super::keeper::{Keeper, server_command};
use super::{attach, namespace, unmount_if_ours};
use crate::settings::Launch;

const STOP_SIGNALS: [i32; 4] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
/// Slurm warns a job of its time limit with these.
const HARMLESS_SIGNALS: [i32; 2] = [SIGUSR1, SIGUSR2];

/// Mounts, calls `on_ready` once the mount answers, and returns when it is unmounted or a signal ends it.
pub fn supervise(launch: &Launch, cache_lock: &File, on_ready: impl FnOnce()) -> anyhow::Result<()> {
    let config = &launch.config;
    let mut signals = Signals::new(STOP_SIGNALS.iter().chain(&HARMLESS_SIGNALS))?;
    let (keeper, stopper) = Keeper::new(Arc::new(attach(config, &config.mountpoint)?));
    let mut restarts = 0..;
    let mut next = || {
        let mut command = server_command(launch, cache_lock);
        if launch.in_place.is_some() {
            namespace::uncover_source(&mut command, &config.source);
        }
        (command, restarts.next().unwrap_or_default())
    };
    let await_signal = move || {
        signals.forever().filter(|signal| STOP_SIGNALS.contains(signal)).for_each(|_| stopper.stop());
    };
    let serve = || {
        std::thread::Builder::new().name("signals".into()).spawn(await_signal)?;
        let server = keeper.start(&mut next)?;
        launch.announce();
        on_ready();
        keeper.keep_running(&mut next, &config.mountpoint, server)
    };
    let served = serve();
    let unmounted = unmount_if_ours(&config.mountpoint, &config.cache_dir, true);
    if let Some(server) = served? {
        server.stop();
    }
    unmounted
}
