//! A volume on a scripted source, with the test in the kernel's place.

mod races;
mod renumbering;

use std::fs::{self, File};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use foreread_fuse_shim::{
    Attr, Call, Connection, FileSystem, HandleId, Ino, Kernel, Name, ReadRequest, Result,
};
use rustix::fs::OFlags;
use tempfile::TempDir;

use super::locator::is_stale;
use super::metadata::BACKGROUND;
use super::source::Posix;
use super::source::fake::Fake;
use super::{Inheritance, Volume};
use crate::config::Config;
use crate::events::Purpose;
use crate::namespace::id_of;

const ROOT: Ino = 1;

struct Bench {
    volume: Volume,
    source: Arc<Fake>,
    dir: TempDir,
}

/// Each comes from a thread of its own.
fn call() -> Call {
    static LAST: AtomicU64 = AtomicU64::new(0);
    let id = LAST.fetch_add(1, SeqCst) + 1;
    Call { id, thread: id as u32, ..BACKGROUND }
}

/// Waits until a further write would move a file's stamps.
fn settle() {
    std::thread::sleep(Duration::from_millis(80));
}

impl Bench {
    fn new(cache_size: u64, files: &[(&str, &[u8])]) -> Bench {
        let dir = tempfile::tempdir().unwrap();
        let [source, cache_dir] = ["source", "cache"].map(|name| dir.path().join(name));
        [&source, &cache_dir].iter().for_each(|dir| fs::create_dir(dir).unwrap());
        for (path, bytes) in files.iter().map(|(name, bytes)| (source.join(name), bytes)) {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
        }
        settle();
        let config = Config {
            source: source.clone(),
            mountpoint: dir.path().join("mount"),
            cache_dir,
            cache_size,
            memory: 2 << 20,
            metadata_ttl: Some(Duration::from_secs(3600)),
            ttl_covers_all_files: false,
            read_only: false,
            allow_other: false,
            passthrough: false,
            trace: None,
            min_free: 0,
            max_files: 1 << 20,
            frozen: None,
            search_cores: None,
            shared_cache: None,
            limits: Default::default(),
            tuning: Default::default(),
        };
        let kernel =
            Kernel::new(Connection { device: File::create("/dev/null").unwrap().into(), features: 0 });
        let ([name_journal, handle_journal], ends) =
            ([(); 2].map(|()| tempfile::tempfile().unwrap()), UnixDatagram::pair().unwrap());
        let inherited = Inheritance {
            name_journal,
            handle_journal,
            frozen: None,
            fd_store: [ends.0.into(), ends.1.into()],
            restarts: 0,
        };
        let posix = Arc::new(Posix::new(&source).unwrap());
        let source = Arc::new(Fake::new(posix.clone()));
        Bench {
            volume: Volume::start_on((posix, source.clone()), &config, Arc::new(kernel), inherited).unwrap(),
            source,
            dir,
        }
    }

    /// The path that another machine would use.
    fn elsewhere(&self, path: &str) -> PathBuf {
        self.dir.path().join("source").join(path)
    }

    fn name(&self, path: &str) -> Name {
        let (dir, name) = path
            .rsplit_once('/')
            .map_or((ROOT, path), |(dir, name)| (self.look_up(&call(), dir).unwrap(), name));
        Name { dir, name: name.as_bytes().into() }
    }

    fn look_up(&self, call: &Call, path: &str) -> Result<Ino> {
        Ok(self.volume.fs.lookup(call, &self.name(path))?.attr.ino)
    }

    fn stat(&self, ino: Ino) -> Attr {
        self.volume.fs.get_attr(&call(), ino).unwrap().attr
    }

    /// As the kernel does, it repeats an open once after ESTALE.
    fn open(&self, path: &str, flags: OFlags) -> Result<(Ino, HandleId)> {
        let call = call();
        let attempt = || {
            self.look_up(&call, path)
                .and_then(|ino| self.volume.fs.open(&call, ino, flags.bits()).map(|_| (ino, call.id)))
        };
        attempt().or_else(|error| if is_stale(&error) { attempt() } else { Err(error) })
    }

    fn read(&self, handle: HandleId, offset: u64, len: u32) -> Result<Vec<u8>> {
        let request = ReadRequest { handle, range: offset..offset + u64::from(len), fills_pages: false };
        Ok(self.volume.fs.read(&call(), &request)?.to_vec())
    }

    fn close(&self, handle: HandleId) {
        self.volume.fs.flush(&call(), handle).and_then(|()| self.volume.fs.release(&call(), handle)).unwrap();
    }

    fn content(&self, path: &str) -> Result<Vec<u8>> {
        let (_, handle) = self.open(path, OFlags::RDONLY)?;
        let mut content = self.read(handle, 0, 1 << 20)?;
        content.extend(self.read(handle, content.len() as u64, 1 << 20)?);
        self.close(handle);
        Ok(content)
    }

    fn write(&self, path: &str, flags: OFlags, bytes: &[u8]) {
        let (_, handle) = self.open(path, flags | OFlags::WRONLY).unwrap();
        self.volume.fs.write(&call(), handle, 0, bytes, flags.contains(OFlags::APPEND)).unwrap();
        self.close(handle);
    }

    /// Fetches a sample as the plan does, which holds no gate.
    fn prefetch(&self, ino: Ino) -> Result<Option<u64>> {
        let parts = &self.volume.parts;
        parts.prefetch.whole(
            &parts.client.actor(&call())?.ahead(),
            id_of(ino),
            Purpose::Prefetch,
            true,
            || true,
        )
    }

    fn rename(&self, from: &str, to: &str) {
        self.volume.fs.rename(&call(), &self.name(from), &self.name(to), 0).unwrap();
    }
}
