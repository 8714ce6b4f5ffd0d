//! Puts the scout on a job's Python path.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use rustix::process::geteuid;
use tempfile::TempDir;

/// Not `foreread`, which would hide the job's own copy of that package.
const PACKAGE: &str = "_foreread_scout";
const DIRECTORY_PREFIX: &str = "foreread-scout-";
/// Names the machine, once the directory is locked. Where machines share TMPDIR, they may not share its locks.
const OWNER: &str = "boot-id";

macro_rules! sources {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../../python/foreread/_scout/", $name)))),*]
    };
}

/// A file's name and content.
type Module = (&'static str, &'static [u8]);

const LIBRARY: Module = ("libscout.so", include_bytes!(concat!(env!("OUT_DIR"), "/libscout.so")));
const START_UP: &[Module] = &sources!["sitecustomize.py"];
const MODULES: &[Module] = &sources![
    "__init__.py",
    "batches.py",
    "channel.py",
    "dry_run.py",
    "epoch.py",
    "file_types.py",
    "forks.py",
    "keys.py",
    "loaders.py",
    "memory.py",
    "native.py",
    "order.py",
    "paths.py",
    "probes.py",
    "process.py",
    "progress.py",
    "shadow.py",
    "stopping.py",
    "stops.py",
    "threads.py",
    "trial.py",
    "waves.py",
    "workers.py"
];

/// The scout's files, which last as long as this does.
pub struct Installation {
    _home: TempDir,
    /// Tells later runs that the directory is in use.
    _lock: File,
}

/// Makes every Python that `command` starts load the scout. `mounts` are the absolute paths, with no links, at
/// which the job sees each mount or a directory in it. Keep the result until the job has ended. An error leaves
/// `command` as it was.
pub fn prepare(command: &mut Command, mounts: &[&Path]) -> anyhow::Result<Installation> {
    let remedy = "cannot write the scout's files; set TMPDIR to a directory of yours, or use --no-scout";
    remove_leftovers(&std::env::temp_dir());
    let home = tempfile::Builder::new().prefix(DIRECTORY_PREFIX).tempdir().context(remedy)?;
    ensure!(!home.path().as_os_str().as_bytes().contains(&b':'), "{remedy}");
    let lock = File::open(home.path()).context(remedy)?;
    // Where locks do not work, no other run can take one either.
    let _ = lock.try_lock_shared();
    write_modules(home.path(), START_UP).context(remedy)?;
    write_modules(&home.path().join(PACKAGE), &[MODULES, &[LIBRARY]].concat()).context(remedy)?;
    fs::write(home.path().join(OWNER), boot_id()).context(remedy)?;

    prepend(command, "PYTHONPATH", home.path(), ":");
    for mount in mounts {
        prepend(command, "FOREREAD_SCOUT", mount, "\n");
    }
    Ok(Installation { _home: home, _lock: lock })
}

/// Removes the directories of this user's runs that were killed.
fn remove_leftovers(temporary: &Path) {
    let Ok(entries) = fs::read_dir(temporary) else { return };
    let boot_id = boot_id();
    for entry in entries.flatten() {
        let is_ours = |metadata: fs::Metadata| metadata.is_dir() && metadata.uid() == geteuid().as_raw();
        let is_left = entry.file_name().as_bytes().starts_with(DIRECTORY_PREFIX.as_bytes())
            && entry.metadata().is_ok_and(is_ours)
            && fs::read(entry.path().join(OWNER)).is_ok_and(|owner| owner == boot_id)
            && File::open(entry.path()).is_ok_and(|home| home.try_lock().is_ok());
        if is_left {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn boot_id() -> Vec<u8> {
    fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// What was there stays, so one `run` may wrap another.
fn prepend(command: &mut Command, variable: &str, path: &Path, separator: &str) {
    let given = command.get_envs().find(|(name, _)| *name == variable);
    let before = given.map_or_else(|| std::env::var_os(variable), |(_, value)| value.map(Into::into));
    let mut list = OsString::from(path);
    // An empty entry would stand for the working directory.
    if let Some(before) = before.filter(|before| !before.is_empty()) {
        list.push(separator);
        list.push(before);
    }
    command.env(variable, list);
}

/// They are open to all, since the job may become another user.
fn write_modules(dir: &Path, modules: &[Module]) -> std::io::Result<()> {
    fs::create_dir_all(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    // A file of this name keeps Python from writing bytecode here.
    for (name, content) in modules.iter().chain(&[("__pycache__", &b""[..])]) {
        fs::write(dir.join(name), content)?;
        fs::set_permissions(dir.join(name), Permissions::from_mode(0o644))?;
    }
    Ok(())
}
