//! The default caches in one directory: how large each is, when it was last used, and how it is removed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use foreread_host::paths::as_bytes;
use serde::{Deserialize, Serialize};

use super::defaults::is_default_name;

const RECORD_NAME: &str = "usage.json";
const RECORD_VERSION: u32 = 1;
const MAX_RECORD_BYTES: u64 = 64 << 10;
/// A cache that is being deleted has this name, and then its size and its old name.
const TRASH_PREFIX: &str = ".removed-";

/// What a server keeps in its cache directory, so that nobody needs to walk millions of files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// Absent for a cache that was last used before there were records.
    #[serde(with = "as_bytes::optional")]
    pub source: Option<PathBuf>,
    pub bytes: u64,
    pub pinned_bytes: u64,
    /// In milliseconds since 1970.
    pub last_used: u64,
}

impl Record {
    /// `copies` is the size of the cached files. The index and the learned state are added to it.
    pub fn of_now(dir: &Path, source: &Path, copies: u64, pinned_bytes: u64) -> Record {
        let (bytes, last_used) = (copies + measure(dir, 0), milliseconds(SystemTime::now()));
        Record { version: RECORD_VERSION, source: Some(source.to_owned()), bytes, pinned_bytes, last_used }
    }

    fn by_walking(dir: &Path) -> Record {
        const DEEPEST: u32 = 8;
        let last_used = fs::metadata(dir).and_then(|dir| dir.modified()).map_or(0, milliseconds);
        Record { version: RECORD_VERSION, bytes: measure(dir, DEEPEST), last_used, ..Record::default() }
    }

    fn read(dir: &Path) -> Option<Record> {
        let mut text = Vec::new();
        File::open(dir.join(RECORD_NAME)).ok()?.take(MAX_RECORD_BYTES).read_to_end(&mut text).ok()?;
        serde_json::from_slice(&text).ok().filter(|record: &Record| record.version == RECORD_VERSION)
    }

    pub fn write(&self, dir: &Path) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        io::Write::write_all(&mut draft, &serde_json::to_vec(self)?)?;
        draft.persist(dir.join(RECORD_NAME)).map(drop).map_err(Into::into)
    }
}

fn milliseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

/// The disk space of the files in `dir`, and in `depth` levels below it.
fn measure(dir: &Path, depth: u32) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() && depth > 0 => measure(&entry.path(), depth - 1),
        Ok(metadata) => metadata.blocks() * 512,
        Err(_) => 0,
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(size).sum()
}

#[derive(Clone, Debug, Default)]
pub struct Cache {
    pub dir: PathBuf,
    pub is_in_use: bool,
    pub record: Record,
}

pub struct Inventory {
    /// The least recently used comes first.
    pub caches: Vec<Cache>,
    /// Directories whose deletion has begun, with their sizes before it.
    trash: Vec<(PathBuf, u64)>,
    free_bytes: u64,
}

impl Inventory {
    pub fn of(parent: &Path) -> Inventory {
        let (mut caches, mut trash) = (Vec::new(), Vec::new());
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            let (name, dir) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if let Some(bytes) =
                name.strip_prefix(TRASH_PREFIX).and_then(|rest| rest.split('-').next()?.parse().ok())
            {
                trash.push((dir, bytes));
            } else if is_default_name(&name) && super::is_tagged(&dir) {
                caches.push(Cache::at(dir));
            }
        }
        caches.sort_by_key(|cache| cache.record.last_used);
        let disk = rustix::fs::statvfs(foreread_host::paths::nearest_existing(parent));
        let free_bytes = disk.map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        Inventory { caches, trash, free_bytes }
    }

    /// What these caches may hold together: half of the space that would be free without them.
    pub fn budget(&self) -> u64 {
        let sizes =
            self.caches.iter().map(|cache| cache.record.bytes).chain(self.trash.iter().map(|trash| trash.1));
        sizes.fold(self.free_bytes, u64::saturating_add) / 2
    }

    /// Finishes the deletions that another process began. It may have been killed.
    pub fn empty_trash(&self) {
        self.trash.iter().for_each(|(dir, _)| drop(fs::remove_dir_all(dir)));
    }
}

impl Cache {
    fn at(dir: PathBuf) -> Cache {
        let is_in_use = super::is_locked(&dir);
        let record = Record::read(&dir).unwrap_or_else(|| {
            // A mount that has just begun is about to write its own.
            if is_in_use {
                return Record::default();
            }
            let record = Record::by_walking(&dir);
            let _ = record.write(&dir);
            record
        });
        Cache { dir, is_in_use, record }
    }

    /// Returns false if a mount has it.
    pub fn remove(&self) -> io::Result<bool> {
        let Some(lock) = super::try_lock(&self.dir)? else { return Ok(false) };
        // Deleting takes long, and meanwhile a new mount should find the name free.
        let name = self.dir.file_name().unwrap_or_default().to_string_lossy();
        let trash = self.dir.with_file_name(format!("{TRASH_PREFIX}{}-{name}", self.record.bytes));
        fs::rename(&self.dir, &trash)?;
        drop(lock);
        match fs::remove_dir_all(&trash) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(true),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_1_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let text = r#"{"version":1,"source":{"Unix":[47,110,255]},"bytes":9,"pinned_bytes":4,"last_used":7}"#;
        fs::write(dir.path().join(RECORD_NAME), text).unwrap();
        let record = Record::read(dir.path()).unwrap();
        assert_eq!(record.source.unwrap().as_os_str().as_encoded_bytes(), b"/n\xff");
        assert_eq!((record.bytes, record.pinned_bytes, record.last_used), (9, 4, 7));
    }
}
