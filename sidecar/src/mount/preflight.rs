//! Checks before a mount. Each failure is one line with its cause and remedy, and nothing is created
//! until every check that needs no change has passed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use foreread_frozen as frozen;
use foreread_host::mount_table::MountTable;
use foreread_host::paths::{nearest_existing, shown};
use foreread_proto::trace;
use foreread_volume::config::Config;
use rustix::fs::{Access, FileType};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::{detach, guard};
use crate::cache_dir;
use crate::settings::{Launch, Scope, sizes};

/// How many of a view's top names must be missing for it to count as another dataset's.
const NAMES_TRIED: usize = 64;

/// Makes the directories ready for a mount, and returns the lock on the cache directory. It chooses among the
/// default ones.
pub fn prepare(launch: &mut Launch, is_for_job: bool) -> anyhow::Result<File> {
    let config = &launch.config;
    if launch.in_place == Some(Scope::Machine) {
        check_machine_wide(&config.source)?;
    }
    check_source(&config.source)?;
    check_nesting(launch)?;
    load_frozen(config)?;
    check_fuse()?;
    if launch.in_place.is_none() {
        clear_dead_mounts(&config.mountpoint)?;
        guard::lift(&config.mountpoint);
        check_mountpoint(&config.mountpoint)?;
    }
    if !launch.has_default_cache {
        cache_dir::inspect(&config.cache_dir)?;
    }
    if let Some(trace) = &config.trace {
        check_trace(trace)?;
    }
    if let Some(address) = launch.metrics_addr {
        TcpListener::bind(address).map_err(|error| {
            anyhow!("cannot serve metrics on {address}: {error}; choose another --metrics-addr")
        })?;
    }
    let (dir, lock) = match config.cache_dir.parent().filter(|_| launch.has_default_cache) {
        Some(parent) => cache_dir::defaults::claim(parent, &config.source)?,
        None if is_for_job => cache_dir::claim_or_share(&config.cache_dir, &config.source)?,
        None => (config.cache_dir.clone(), cache_dir::claim(&config.cache_dir)?),
    };
    let config = &mut launch.config;
    config.cache_dir = dir;
    if launch.in_place.is_none() {
        fs::create_dir_all(&config.mountpoint).map_err(|error| unusable_point(&config.mountpoint, error))?;
    }
    sizes::warn_of_unlikely(config);
    Ok(lock)
}

fn check_machine_wide(source: &Path) -> anyhow::Result<()> {
    let name = shown(source);
    ensure!(
        capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::SYS_ADMIN)),
        "only root, with CAP_SYS_ADMIN, can mount over {name} for the whole machine; \
         use `foreread run SOURCE -- COMMAND` for one job, or give a mount point"
    );
    while let Some(entry) = MountTable::read()?.holding(source).filter(|entry| entry.is_foreread()) {
        ensure!(
            is_dead(&entry.point),
            "{name} is in the foreread mount at {} already; use that, or run `foreread unmount` on it",
            shown(&entry.point)
        );
        detach(&entry.point, true)?;
    }
    Ok(())
}

pub fn check_source(source: &Path) -> anyhow::Result<()> {
    let name = shown(source);
    // `fs::metadata` asks for the birth time too, which some builds of libfuse 3.18 never answer.
    match rustix::fs::stat(source).map_err(std::io::Error::from) {
        Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_dir() => Ok(()),
        Ok(_) => bail!("the source {name} is not a directory; name the directory that holds it"),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("the source {name} does not exist; check the path, and that the NAS is mounted there")
        }
        Err(error) => bail!("cannot reach the source {name}: {error}; check that you can list it"),
    }
}

/// The view that `--frozen` names, in sealed memory.
pub fn load_frozen(config: &Config) -> anyhow::Result<Option<File>> {
    let Some(path) = &config.frozen else { return Ok(None) };
    ensure!(
        !config.allow_other || rustix::process::geteuid().is_root(),
        "without root, other users would be held to the frozen modes and not to the source's; \
         mount as root, or leave out --allow-other or --frozen"
    );
    let (view, memory) = frozen::load(path)?;
    ensure!(
        may_be_view_of(&view, &config.source),
        "{} is a view of {}, and the source {} holds none of its names; name that dataset's directory, \
         or freeze this one",
        shown(path),
        shown(OsStr::from_bytes(&view.header.source).as_ref()),
        shown(&config.source)
    );
    Ok(Some(memory))
}

/// The dataset may be mounted at another path here, and any of its files may have gone.
fn may_be_view_of(view: &frozen::View, source: &Path) -> bool {
    let is_missing = |entry: frozen::Entry| {
        rustix::fs::lstat(source.join(OsStr::from_bytes(entry.name)))
            .is_err_and(|errno| errno == Errno::NOENT)
    };
    let mut names = view.at(b"").into_iter().flat_map(|root| root.children()).peekable();
    view.header.source == source.as_os_str().as_bytes()
        || names.peek().is_none()
        || !names.take(NAMES_TRIED).all(is_missing)
}

/// A warning with its remedy, if the source is mounted in a way that defeats prefetching.
pub fn serial_opens(source: &Path) -> Option<String> {
    let mounts = MountTable::read().ok()?;
    let mount = mounts.holding(source).filter(|mount| mount.is_nfs_4_0())?;
    Some(format!(
        "{} is mounted with NFS v4.0, whose client sends a user's opens and closes one at a time, so small \
         files cannot be prefetched in parallel; mount it with vers=4.1 or vers=3",
        shown(&mount.point)
    ))
}

pub fn check_fuse() -> anyhow::Result<()> {
    let Err(error) = File::options().read(true).write(true).open("/dev/fuse") else { return Ok(()) };
    let remedy = match error.kind() {
        ErrorKind::PermissionDenied => "make it mode 0666",
        _ => "run `modprobe fuse`",
    };
    bail!("cannot open /dev/fuse: {error}; {remedy}, or give the container `--device /dev/fuse`")
}

fn check_nesting(launch: &Launch) -> anyhow::Result<()> {
    let config = &launch.config;
    let own_point = launch.in_place.is_none().then_some(&config.mountpoint);
    ensure!(
        own_point != Some(&config.source),
        "the mount point {} is also the source; to mount in place, leave the mount point out",
        shown(&config.source)
    );
    let mut places = Vec::from_iter(own_point.map(|point| ("mount point", point)));
    places.extend([("cache directory", &config.cache_dir), ("source", &config.source)]);
    for &(inner_role, inner) in &places {
        for &(outer_role, outer) in &places {
            ensure!(
                inner_role == outer_role || !inner.starts_with(outer),
                "the {inner_role} {} is {} the {outer_role} {}; choose directories that lie apart",
                shown(inner),
                if inner == outer { "also" } else { "inside" },
                shown(outer)
            );
        }
    }
    if let Some(trace) =
        config.trace.as_ref().filter(|trace| own_point.is_some_and(|point| trace.starts_with(point)))
    {
        bail!("the trace {} is inside the mount point; give --trace a path outside it", shown(trace));
    }
    Ok(())
}

/// A foreread mount whose supervisor was killed stays in place, and answers every request with ENOTCONN.
pub fn is_dead(point: &Path) -> bool {
    // The kernel never answers statfs from its cache, as it may stat.
    matches!(rustix::fs::statfs(point), Err(Errno::NOTCONN | Errno::CONNABORTED))
}

fn clear_dead_mounts(point: &Path) -> anyhow::Result<()> {
    let name = shown(point);
    while let Some(entry) = MountTable::read()?.at(point) {
        if guard::is_guard(entry) {
            detach(point, true)?;
            continue;
        }
        ensure!(
            entry.is_foreread(),
            "the mount point {name} is busy: a {} file system is mounted there; \
             unmount it, or use a directory inside it. For a second source, use `run --also`",
            shown(entry.fs_type.as_ref())
        );
        ensure!(
            is_dead(point),
            "the mount point {name} is busy: foreread is mounted there; run `foreread unmount` on it"
        );
        detach(point, true)?;
        tracing::debug!("cleared a dead mount at {name}");
    }
    Ok(())
}

fn check_mountpoint(point: &Path) -> anyhow::Result<()> {
    match fs::read_dir(point).map(|mut entries| entries.next()) {
        Ok(Some(_)) => bail!(
            "the mount point {} is not empty, and a mount would hide its files; name an empty or new directory, \
             or for a second source use `run --also`",
            shown(point)
        ),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(unusable_point(point, error)),
        _ if rustix::process::geteuid().is_root() => Ok(()),
        // fusermount3 mounts only on a directory that the user may write to.
        _ => rustix::fs::access(nearest_existing(point), Access::WRITE_OK)
            .map_err(|errno| unusable_point(point, errno.into())),
    }
}

fn unusable_point(point: &Path, error: std::io::Error) -> anyhow::Error {
    anyhow!("cannot use the mount point {}: {error}; name an empty directory of your own", shown(point))
}

fn check_trace(path: &Path) -> anyhow::Result<()> {
    let name = shown(path);
    let writable = match fs::metadata(path) {
        Ok(metadata) => {
            let holds_data = metadata.is_dir() || metadata.len() > 0;
            ensure!(
                !holds_data || File::open(path).is_ok_and(|file| trace::Reader::new(file).is_ok()),
                "{name} exists and is not a trace; give --trace the name of a new file"
            );
            rustix::fs::access(path, Access::WRITE_OK)
        }
        Err(_) => rustix::fs::access(path.parent().unwrap_or(path).join("."), Access::WRITE_OK),
    };
    writable.map_err(|errno| {
        anyhow!("cannot write the trace {name}: {errno}; give --trace a path in a writable directory")
    })
}
