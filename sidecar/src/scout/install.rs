//! Puts the scout on a job's Python path.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use tempfile::TempDir;

/// Not `foreread`, which would hide the job's own copy of that package.
const PACKAGE: &str = "_foreread_scout";

macro_rules! sources {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../python/foreread/_scout/", $name)))),*]
    };
}

const START_UP: &[(&str, &str)] = &sources!["sitecustomize.py"];
const MODULES: &[(&str, &str)] = &sources![
    "__init__.py",
    "channel.py",
    "dry_run.py",
    "epoch.py",
    "isolation.py",
    "loaders.py",
    "paths.py",
    "probes.py",
    "process.py",
    "progress.py",
    "stopping.py",
    "syscalls.py",
    "trial.py"
];

/// Makes every Python that `command` starts load the scout. `mount` is the absolute path, with no links, at
/// which the job sees the mount or a directory in it. The scout's files last as long as the result does, so
/// keep that until the job has ended. An error leaves `command` as it was.
pub fn prepare(command: &mut Command, mount: &Path) -> anyhow::Result<TempDir> {
    let remedy = "cannot write the scout's files; set TMPDIR to a directory of yours, or use --no-scout";
    let home = tempfile::Builder::new().prefix("foreread-scout-").tempdir().context(remedy)?;
    ensure!(!home.path().as_os_str().as_bytes().contains(&b':'), "{remedy}");
    write_modules(home.path(), START_UP).context(remedy)?;
    write_modules(&home.path().join(PACKAGE), MODULES).context(remedy)?;

    prepend(command, "PYTHONPATH", home.path(), ":");
    prepend(command, "FOREREAD_SCOUT", mount, "\n");
    Ok(home)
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
fn write_modules(dir: &Path, modules: &[(&str, &str)]) -> std::io::Result<()> {
    fs::create_dir_all(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    // A file of this name keeps Python from writing bytecode here.
    for (name, text) in modules.iter().chain(&[("__pycache__", "")]) {
        fs::write(dir.join(name), text)?;
        fs::set_permissions(dir.join(name), Permissions::from_mode(0o644))?;
    }
    Ok(())
}
