//! `foreread doctor`: what this machine allows, and how fast its disk and a source are.
//!
//! It tries things rather than infer them from version numbers: it makes a real mount, and uses it.

mod source;

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, anyhow};
use clap::Args;
use foreread_host::mount_table::MountTable;
use foreread_host::paths::{nearest_existing, resolve, shown};
use foreread_proto::control::Status;
use foreread_proto::units::{format_rate, format_size};
use rustix::thread::{Uid, set_thread_res_uid};

use crate::cache_dir;
use crate::control::client::Client;
use crate::mount::preflight;
use crate::settings::{Launch, Options, Place};
use crate::shared_mount::Lease;

/// The kernel gives the host's pid namespace this inode number on every machine.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

const TRIAL_TEXT: &[u8] = b"a trial";
const NOBODY: u32 = 65534;
const SANDBOX_REMEDY: &str = "it needs Linux 4.18 or later, and a container's default seccomp profile";

/// Enough to outlast a disk's first latency, and quick on a slow one.
const TRIAL_WRITE_BYTES: usize = 32 << 20;
/// Below this, the cache disk is no faster than a gigabit link.
const SLOW_DISK_BYTES_PER_SECOND: u64 = 100_000_000;
const LITTLE_ROOM: u64 = 2 << 30;

#[derive(Args)]
pub struct DoctorArgs {
    /// A dataset's directory on the NAS, to measure. It is only read
    source: Option<PathBuf>,
    /// The cache directory to check [default: the one that `mount` would choose]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

/// Each warning and failure ends with its remedy.
enum Finding {
    Good(String),
    Warning(String),
    Failure(String),
}

impl From<anyhow::Error> for Finding {
    fn from(error: anyhow::Error) -> Finding {
        Finding::Failure(format!("{error:#}"))
    }
}

impl DoctorArgs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mut failed = false;
        let mut tell = |subject: &str, finding: Finding| {
            let (verdict, text) = match &finding {
                Finding::Good(text) => ("ok", text),
                Finding::Warning(text) => ("warn", text),
                Finding::Failure(text) => ("FAIL", text),
            };
            failed |= matches!(finding, Finding::Failure(_));
            let _ = writeln!(io::stdout(), "{verdict:<4}  {subject:<11}  {text}");
        };
        // Like a mount, it takes the cache directory from the flag, a variable or the config file.
        let options = Options::with_cache_dir(self.cache_dir);
        let nowhere = Path::new("/nonexistent");
        let launch = Launch::resolve(self.source.as_deref().unwrap_or(nowhere), Place::At(nowhere), options)?;
        let cache_dir = &launch.config.cache_dir;
        match trial_mount(cache_dir) {
            Ok(status) => {
                tell("FUSE", Finding::Good("a trial mount worked".into()));
                tell("passthrough", passthrough(&status));
            }
            Err(error) => tell("FUSE", error.into()),
        }
        tell("pids", pid_visibility());
        tell("cache disk", cache_disk(cache_dir).unwrap_or_else(Finding::from));
        if self.source.is_some() {
            tell("source", source::measure(launch.config.source.clone()));
            if let Some(warning) = preflight::serial_opens(&launch.config.source) {
                tell("NFS", Finding::Warning(warning));
            }
        }
        Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

/// The trial's cache is on the real cache's disk if it can be, since passthrough depends on that disk.
fn trial_mount(cache_dir: &Path) -> anyhow::Result<Status> {
    let scratch = tempfile::tempdir().context("cannot make a directory for a trial mount; set TMPDIR")?;
    let on_cache_disk = tempfile::tempdir_in(nearest_existing(cache_dir)).ok();
    let cache = on_cache_disk.as_ref().unwrap_or(&scratch).path().join("cache");
    let [source, point] = ["source", "mount"].map(|name| scratch.path().join(name));
    let (dir, is_root) = (source.join("dir"), rustix::process::geteuid().is_root());
    fs::create_dir_all(&dir)?;
    fs::write(dir.join("file"), TRIAL_TEXT)?;
    for path in [scratch.path(), &source, &dir, &dir.join("file")] {
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
    }
    let mut options = Options::with_cache_dir(Some(cache));
    options.allow_other = Some(is_root);
    let launch = Launch::from_overrides(&source, Place::At(&point), options)?;
    let _mount = Lease::take(&launch, &mut io::sink())?;
    let file = point.join("dir/file");
    let used = read_back(&file).and_then(|()| fs::write(point.join("new"), TRIAL_TEXT));
    used.map_err(|error| anyhow!("a trial mount cannot read and write: {error}; {SANDBOX_REMEDY}"))?;
    read_as_another_user(&dir.join("file"), &file).map_err(|error| {
        anyhow!("a trial mount with --allow-other fails other users: {error}; {SANDBOX_REMEDY}")
    })?;
    Client::connect(&MountTable::read()?.find(&point)?.0)?.status()
}

fn read_back(file: &Path) -> io::Result<()> {
    if fs::read(file)? == TRIAL_TEXT { Ok(()) } else { Err(io::Error::other("the bytes differ")) }
}

/// There is nothing to try where this process cannot become another user, or that user cannot read `bare` either.
fn read_as_another_user(bare: &Path, mounted: &Path) -> io::Result<()> {
    let nobody = Uid::from_raw(NOBODY);
    let read = || match set_thread_res_uid(nobody, nobody, nobody).is_ok() && read_back(bare).is_ok() {
        true => read_back(mounted),
        false => Ok(()),
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, read)?.join().unwrap_or(Ok(()))
    })
}

fn passthrough(status: &Status) -> Finding {
    if status.passthrough {
        return Finding::Good("the kernel reads cached files itself".into());
    }
    let system = rustix::system::uname();
    Finding::Warning(format!(
        "not available, so hits cost more CPU; it needs Linux 6.9 or later (this is {}), and root with \
         CAP_SYS_ADMIN outside a user namespace",
        system.release().to_string_lossy()
    ))
}

fn pid_visibility() -> Finding {
    if fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() == HOST_PID_NAMESPACE) {
        return Finding::Good("every process on this machine is visible".into());
    }
    Finding::Warning(
        "this is a container, and readers outside its pid namespace cannot be told apart; run the job in it, \
         or share it (shareProcessNamespace, hostPID, --pid)"
            .into(),
    )
}

fn cache_disk(dir: &Path) -> anyhow::Result<Finding> {
    cache_dir::inspect(dir)?;
    let existing = resolve(nearest_existing(dir))?;
    let disk = rustix::fs::statvfs(&existing)?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let mounts = MountTable::read()?;
    let mount = mounts.holding(&existing).context("the cache directory is on no mount")?;
    let mut facts =
        format!("{} on {}, {} free", shown(dir), shown(mount.fs_type.as_ref()), format_size(free));
    let fault = if mount.is_remote() {
        "it is not a local disk"
    } else if matches!(mount.fs_type.as_str(), "tmpfs" | "ramfs") {
        "it takes RAM, and is lost at a reboot"
    } else if free < LITTLE_ROOM {
        "that is little room"
    } else {
        let rate = write_rate(&existing)
            .map_err(|error| anyhow!("{facts}: cannot write: {error}; name another with --cache-dir"))?;
        facts += &format!(", writes {}", format_rate(rate));
        if rate >= SLOW_DISK_BYTES_PER_SECOND {
            return Ok(Finding::Good(facts));
        }
        "that is slow"
    };
    Ok(Finding::Warning(format!("{facts}: {fault}; put --cache-dir on a local SSD")))
}

fn write_rate(dir: &Path) -> io::Result<u64> {
    // Zeroes would flatter a disk that compresses.
    let words = (0..1u64 << 17).map(|n| xxhash_rust::xxh3::xxh3_64(&n.to_le_bytes()));
    let block: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
    let mut file = tempfile::tempfile_in(dir)?;
    let start = Instant::now();
    for _ in 0..TRIAL_WRITE_BYTES / block.len() {
        file.write_all(&block)?;
    }
    file.sync_data()?;
    Ok((TRIAL_WRITE_BYTES as f64 / start.elapsed().as_secs_f64()) as u64)
}
