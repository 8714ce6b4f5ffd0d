//! Who may use a directory as a cache.
//!
//! The cache deletes files, so it takes only a directory that is empty or carries its own tag. The lock is
//! an flock on the directory itself, which outlasts the directory being emptied by hand.

pub mod budget;
pub mod defaults;
pub mod inventory;

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use foreread_host::mount_table::MountTable;
use foreread_host::paths::{nearest_existing, shown};
use rustix::fs::Access;
use rustix::process::geteuid;

pub const SOCKET_NAME: &str = "control.sock";
pub const LOG_NAME: &str = "foreread.log";
/// It holds the caches of further mounts that were given the same directory.
pub const SOURCES_NAME: &str = "sources";
const TAG_NAME: &str = "CACHEDIR.TAG";

/// The first line tells backup tools to skip the directory. The second tells it from other programs' caches.
const TAG_OPENING: &str = "Signature: 8a477f597d28d172789f06886806bc55\n# foreread cache, format ";
const FORMAT: &str = "1";

/// A mount that was just killed holds the lock a moment longer.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Refuses a directory that must not become a cache. It changes nothing.
pub fn inspect(dir: &Path) -> anyhow::Result<()> {
    let name = shown(dir);
    let metadata = match fs::metadata(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return ensure_writable(dir),
        other => other.map_err(|error| unusable(dir, error))?,
    };
    ensure!(metadata.is_dir(), "the cache directory {name} is a file; name a directory with --cache-dir");
    ensure_writable(dir)?;
    match read_tag(dir).strip_prefix(TAG_OPENING).and_then(|rest| rest.lines().next()) {
        Some(FORMAT) => {}
        Some(_) => bail!(
            "the cache directory {name} was made by a newer foreread; upgrade, or name another with --cache-dir"
        ),
        None => {
            let mut entries = fs::read_dir(dir).map_err(|error| unusable(dir, error))?.flatten();
            let is_foreign = |entry: &fs::DirEntry| match entry.file_name().to_str() {
                Some("lost+found") => false,
                // Another run may be writing the tag now.
                Some(TAG_NAME) => !read_tag(dir).is_empty() && !is_tagged(dir),
                _ => !is_tagged(dir),
            };
            if let Some(entry) = entries.find(is_foreign) {
                bail!(
                    "the cache directory {name} holds files that are not foreread's, such as {}; \
                     name an empty or new directory with --cache-dir",
                    shown(entry.file_name().as_ref())
                );
            }
        }
    }
    ensure!(
        metadata.uid() == geteuid().as_raw() && metadata.mode() & libc::S_ISVTX == 0,
        "the cache directory {name} is shared or belongs to another user, so it cannot be made private; \
         name a new directory inside it with --cache-dir"
    );
    Ok(())
}

/// Takes a directory that passed [`inspect`]. It is this mount's until every copy of the handle is closed.
pub fn claim(dir: &Path) -> anyhow::Result<File> {
    try_claim(dir)?.ok_or_else(|| in_use(dir))
}

/// As [`claim`], for a job, which must not fail because another mount has the directory. It then gets one inside.
pub fn claim_or_share(dir: &Path, source: &Path) -> anyhow::Result<(PathBuf, File)> {
    if let Some(lock) = try_claim(dir)? {
        return Ok((dir.to_owned(), lock));
    }
    let (inner, lock) = defaults::claim(&dir.join(SOURCES_NAME), source)?;
    tracing::warn!(
        "another mount is using the cache directory {}, so this run has a cache of its own inside it, and their \
         sizes add up",
        shown(dir)
    );
    Ok((inner, lock))
}

fn try_claim(dir: &Path) -> anyhow::Result<Option<File>> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        if let Some(lock) = try_lock(dir).map_err(|error| unusable(dir, error))? {
            return mark(dir).map(|()| Some(lock)).map_err(|error| unusable(dir, error));
        }
        if Instant::now() > deadline {
            return Ok(None);
        }
        thread::sleep(LOCK_PAUSE);
    }
}

/// Makes the directory, and locks it. Returns `None` if a mount has it.
fn try_lock(dir: &Path) -> io::Result<Option<File>> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    while Instant::now() < deadline {
        let lock = create(dir).and_then(|()| File::open(dir))?;
        let locked = lock.metadata()?.ino();
        match lock.try_lock() {
            // An idle cache may have been removed since it was opened.
            Ok(()) if fs::metadata(dir).is_ok_and(|now| now.ino() == locked) => return Ok(Some(lock)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if is_locked(dir) => break,
            // Someone was only looking, with `is_locked`.
            _ => thread::sleep(LOCK_PAUSE),
        }
    }
    Ok(None)
}

/// Makes a directory a cache's, if it may be one.
pub fn adopt(dir: &Path) -> anyhow::Result<()> {
    inspect(dir)?;
    mark(dir).map_err(|error| unusable(dir, error))
}

fn is_tagged(dir: &Path) -> bool {
    read_tag(dir).starts_with(TAG_OPENING)
}

/// Makes the directory exist, private and tagged.
pub fn mark(dir: &Path) -> io::Result<()> {
    create(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o700))?;
    if is_tagged(dir) {
        return Ok(());
    }
    let tag = dir.join(TAG_NAME);
    let text = format!("{TAG_OPENING}{FORMAT}\n# It holds only copies, and is safe to delete.\n");
    // Half a tag, left by a full disk, would make the directory look like someone else's.
    fs::write(&tag, text).inspect_err(|_| drop(fs::remove_file(&tag)))
}

pub fn is_locked(dir: &Path) -> bool {
    File::open(dir).is_ok_and(|dir| matches!(dir.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn create(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

fn read_tag(dir: &Path) -> String {
    let mut text = String::new();
    let read = File::open(dir.join(TAG_NAME)).and_then(|tag| tag.take(1024).read_to_string(&mut text));
    read.map(|_| text).unwrap_or_default()
}

fn ensure_writable(dir: &Path) -> anyhow::Result<()> {
    rustix::fs::access(nearest_existing(dir), Access::WRITE_OK | Access::EXEC_OK)
        .map_err(|errno| unusable(dir, errno.into()))
}

fn unusable(dir: &Path, error: io::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "cannot write to the cache directory {}: {error}; name a writable one with --cache-dir",
        shown(dir)
    )
}

fn in_use(dir: &Path) -> anyhow::Error {
    let mut tables =
        MountTable::read().into_iter().chain(MountTable::of_other_namespaces().map(|(_, table)| table));
    let holder =
        tables.find_map(|mounts| Some(format!("the mount at {}", shown(&mounts.with_cache(dir)?.point))));
    anyhow::anyhow!(
        "the cache directory {} is in use by {}; unmount that, or name another with --cache-dir",
        shown(dir),
        holder.as_deref().unwrap_or("another mount")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inspect_with_tag(text: &str) -> anyhow::Result<()> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(TAG_NAME), text).unwrap();
        fs::create_dir(dir.path().join("objects")).unwrap();
        inspect(dir.path())
    }

    #[test]
    fn only_our_own_tag_makes_a_directory_ours() {
        let signature = "Signature: 8a477f597d28d172789f06886806bc55\n";
        inspect_with_tag(&format!("{signature}# foreread cache, format 1\n")).unwrap();
        let newer = inspect_with_tag(&format!("{signature}# foreread cache, format 12\n")).unwrap_err();
        assert!(newer.to_string().contains("newer"));
        let foreign = inspect_with_tag(&format!("{signature}# Made by a compiler.\n")).unwrap_err();
        assert!(foreign.to_string().contains("not foreread's"));
    }
}
