//! Where a cache goes if the user names no directory.

use std::env;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use foreread_host::mount_table::MountTable;
use foreread_host::paths::{resolve, shown};
use rustix::process::geteuid;

/// How many mounts of one source get a default directory.
const SLOTS: u32 = 64;
const HASH_DIGITS: usize = 16;

/// It depends only on the source, so that a remount finds its cache warm.
pub fn name_for(source: &Path, slot: u32) -> String {
    format!("{:0HASH_DIGITS$x}-{slot}", xxhash_rust::xxh3::xxh3_64(source.as_os_str().as_bytes()))
}

/// Root's parent directory also holds the caches that the systemd unit names.
pub fn is_default_name(name: &str) -> bool {
    name.split_once('-').is_some_and(|(hash, slot)| {
        hash.len() == HASH_DIGITS && u64::from_str_radix(hash, 16).is_ok() && slot.parse::<u32>().is_ok()
    })
}

/// Takes the first directory for `source` in `parent` that no mount has.
pub fn claim(parent: &Path, source: &Path) -> anyhow::Result<(PathBuf, File)> {
    for slot in 1..=SLOTS {
        let dir = parent.join(name_for(source, slot));
        if let Some(lock) = super::try_lock(&dir).map_err(|error| super::unusable(&dir, error))? {
            super::adopt(&dir)?;
            return Ok((dir, lock));
        }
    }
    bail!("every default cache directory is in use; pass --cache-dir")
}

/// The directory, on a local disk, that holds the default cache of `source`.
pub fn parent_for(source: &Path, mounts: &MountTable) -> anyhow::Result<PathBuf> {
    // On a cluster, the home directory is often on the very NAS that is being cached.
    let usual = usual_parent().filter(|dir| {
        let remote = mounts.holding(dir).is_some_and(|entry| entry.is_remote());
        !remote && !dir.starts_with(source) && super::ensure_writable(dir).is_ok()
    });
    usual.map_or_else(spare_parent, Ok)
}

/// Each directory that [`parent_for`] may choose.
pub fn parents() -> impl Iterator<Item = PathBuf> {
    usual_parent().into_iter().chain(spare_parent().ok())
}

fn usual_parent() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let caches = variable("XDG_CACHE_HOME").or_else(|| match geteuid().is_root() {
        true => Some("/var/cache".into()),
        false => variable("HOME").map(|home| home.join(".cache")),
    });
    resolve(&caches?.join("foreread")).ok()
}

fn spare_parent() -> anyhow::Result<PathBuf> {
    let user = geteuid().as_raw();
    let dir = resolve(Path::new("/var/tmp"))?.join(format!("foreread-{user}"));
    let is_ours = |metadata: fs::Metadata| metadata.is_dir() && metadata.uid() == user;
    ensure!(
        fs::symlink_metadata(&dir).map_or(true, is_ours),
        "the default cache directory {} belongs to another user; pass --cache-dir",
        shown(&dir)
    );
    Ok(dir)
}
