//! The process that serves the mount.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::Duration;

use foreread_fuse_shim::Kernel;
use foreread_volume::Volume;
use foreread_volume::config::Config;
use foreread_volume::steer::{Snapshot, Steer};
use rustix::process::{Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};

use super::handover::{Handover, READY};

/// A terminal or a scheduler sends these to every process of a job, and the supervisor alone acts on them.
const IGNORED_SIGNALS: [i32; 7] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXFSZ];

/// Other calls wait meanwhile.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);

/// Lets the tests check on any kernel how a server recovers before Linux 6.9. It is not a setting.
const NO_RESEND_VARIABLE: &str = "_FOREREAD_NO_RESEND";

/// Serves until the mount is gone or the supervisor says to stop. `on_end` gets the last figures.
pub fn serve(
    config: &Config,
    on_start: impl FnOnce(Arc<dyn Steer>) -> anyhow::Result<()>,
    on_end: impl FnOnce(Snapshot),
) -> anyhow::Result<()> {
    prepare_process();
    let mut supervisor = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let Handover { mut connection, ledger, inheritance } = Handover::receive(&supervisor)?;
    if std::env::var_os(NO_RESEND_VARIABLE).is_some() {
        connection.forgo_resending();
    }
    let (kernel, is_resumed) = (Arc::new(Kernel::new(connection)), inheritance.restarts > 0);
    let started = Volume::start(config, kernel.clone(), inheritance);
    let volume = match started.and_then(|volume| on_start(volume.control.clone()).map(|()| volume)) {
        Ok(volume) => volume,
        Err(error) => return Ok(writeln!(supervisor, "{error:#}")?),
    };

    let (end, ended) = sync_channel(2);
    let (served, unmounted, mut listener) = (volume.fs.clone(), end.clone(), supervisor.try_clone()?);
    let draining = kernel.clone();
    thread::Builder::new()
        .name("fuse".into())
        .spawn(move || unmounted.send(kernel.serve(served, ledger, is_resumed)))?;
    thread::Builder::new().name("supervisor".into()).spawn(move || {
        if listener.read_exact(&mut [0]).is_ok() && !draining.drain(DRAIN_PATIENCE) {
            tracing::warn!("the server is ending with calls that still wait for the source");
        }
        end.send(Ok(()))
    })?;
    supervisor.write_all(READY.as_bytes())?;

    let result = ended.recv()?;
    volume.close();
    foreread_volume::lock_times::log();
    on_end(volume.control.snapshot());
    // The process cannot end while one of its threads hangs on the source, so its exit is no sign to wait for.
    let _ = supervisor.shutdown(Shutdown::Write);
    Ok(result?)
}

fn prepare_process() {
    for signal in IGNORED_SIGNALS {
        // SAFETY: ignoring a signal runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    // A thread that panicked may leave readers waiting for ever. A new server answers them.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !foreread_text::parquet::is_decoding() {
            let _ = kill_process(getpid(), Signal::KILL);
        }
    }));
    tune_allocator();
}

/// With glibc's defaults, hundreds of threads that trade chunk-sized buffers keep several times `--memory`.
/// Each arena has one lock, so a large machine gets one for every four cores.
fn tune_allocator() {
    let arenas = (thread::available_parallelism().map_or(1, usize::from) / 4).clamp(2, 16);
    // SAFETY: these calls take no pointers, and no other thread runs yet.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, arenas as i32);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
    }
}
