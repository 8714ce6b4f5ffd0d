//! Walks a source breadth first. It lists many directories at once, and then stats all their names at once, so
//! that neither a wide tree nor one huge directory costs a round trip after another.

use std::collections::{HashSet, VecDeque};
use std::ffi::{CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{anyhow, ensure};
use foreread_fuse_shim::{Attr, Errno, FileType};
use foreread_host::paths::shown;
use foreread_host::stat::{attr_of, device_of};
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, Statx, StatxFlags};
use xxhash_rust::xxh3::xxh3_128;

use super::View;
use super::format::{Header, Node, encode};
use super::numbering::numbered_by;

const THREADS: usize = 64;
/// Each directory of a round holds a descriptor.
const DIRS_IN_A_ROUND: usize = 64;
/// The walk takes about 250 bytes of memory for each.
const MAX_ENTRIES: usize = 200_000_000;
/// A directory that changed less long ago may change again and keep its stamps, on the coarsest clock in use.
const SETTLED: Duration = Duration::from_millis(2020);

pub trait WalkProgress: Sync {
    fn listed(&self, names: u64);
    fn examined_one(&self);
}

pub struct Walk<'a> {
    pub source: &'a Path,
    /// Shell patterns of names to leave out.
    pub excluded: &'a [Vec<u8>],
    /// The view's own file, which is left out if it lies in the source. Both paths are resolved.
    pub view_file: &'a Path,
    pub progress: &'a dyn WalkProgress,
}

struct Listed {
    fd: OwnedFd,
    stat: Statx,
    names: Vec<CString>,
    is_complete: bool,
    ignores_case: bool,
}

/// Maps the items in their order, and gives up at the first error.
fn in_parallel<T: Sync, U: Send + Sync>(
    items: &[T],
    each: impl Fn(&T) -> anyhow::Result<U> + Sync,
) -> anyhow::Result<Vec<U>> {
    let results: Vec<OnceLock<_>> = items.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let work = || {
        let mine = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&at| at < items.len());
        for at in mine {
            if results[at].get_or_init(|| each(&items[at])).is_err() {
                next.store(items.len(), Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..items.len().min(THREADS) {
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

fn matches(pattern: &CString, name: &CString) -> bool {
    // SAFETY: both are C strings, and the call only reads them.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}

fn is_settled(dir: &Attr) -> bool {
    let changed = UNIX_EPOCH + Duration::from_nanos(dir.ctime.max(0) as u64);
    SystemTime::now().duration_since(changed).is_ok_and(|age| age > SETTLED)
}

fn os(name: &[u8]) -> &OsStr {
    OsStr::from_bytes(name)
}

fn unreadable(path: &Path, errno: Errno) -> anyhow::Error {
    let remedy = match errno {
        Errno::ACCESS | Errno::PERM => "run as a user who may, or freeze with --exclude and its name",
        _ => "check that the source is reachable and is not being changed, and try again",
    };
    anyhow!("cannot read {}: {errno}; {remedy}", shown(path))
}

impl Walk<'_> {
    pub fn run(&self) -> anyhow::Result<View> {
        let patterns: Vec<CString> =
            self.excluded.iter().filter_map(|pattern| CString::new(&**pattern).ok()).collect();
        let root = rustix::fs::statx(CWD, self.source, AtFlags::empty(), StatxFlags::TYPE);
        let device = device_of(&root.map_err(|errno| unreadable(self.source, errno))?);
        let mut nodes = vec![Node::default()];
        let mut unlisted = VecDeque::from([(0, self.source.to_owned())]);
        while !unlisted.is_empty() {
            let round: Vec<(usize, PathBuf)> =
                unlisted.drain(..unlisted.len().min(DIRS_IN_A_ROUND)).collect();
            let listings = in_parallel(&round, |(_, path)| {
                self.list(path, &patterns).map_err(|errno| unreadable(path, errno))
            })?;
            let mut names = Vec::new();
            for ((_, path), dir) in round.iter().zip(&listings) {
                names.extend(dir.names.iter().map(|name| (path, &dir.fd, name)));
            }
            ensure!(
                nodes.len() + names.len() <= MAX_ENTRIES,
                "{} holds over {MAX_ENTRIES} names; freeze a directory in it, or give --exclude",
                shown(self.source)
            );
            let found = in_parallel(&names, |&(path, dir, name)| {
                self.progress.examined_one();
                examine(dir, name, device).map_err(|errno| unreadable(&path.join(os(name.as_bytes())), errno))
            })?;
            let mut found = found.into_iter();
            for ((number, path), dir) in round.iter().zip(&listings) {
                let (first, attr) = (nodes.len(), attr_of(&dir.stat, device));
                for child in found.by_ref().take(dir.names.len()).flatten() {
                    if FileType::from_raw_mode(child.attr.mode).is_dir() {
                        unlisted.push_back((nodes.len(), path.join(os(&child.name))));
                    }
                    nodes.push(child);
                }
                let (children, node) = (first as u32..nodes.len() as u32, &mut nodes[*number]);
                node.is_complete = dir.is_complete && children.len() == dir.names.len();
                (node.attr, node.children) = (attr, children);
                (node.is_on_root_device, node.ignores_case) =
                    (device_of(&dir.stat) == device, dir.ignores_case);
            }
        }
        let header = Header {
            source: self.source.as_os_str().as_bytes().into(),
            numbered_by: numbered_by(self.source),
            excluded: self.excluded.into(),
            entries: 0,
        };
        Ok(View::new(encode(header, &nodes)?.into())?)
    }

    fn list(&self, path: &Path, patterns: &[CString]) -> rustix::io::Result<Listed> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let fd = rustix::fs::open(path, flags, Mode::empty())?;
        let fresh = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        let stat = rustix::fs::statx(&fd, "", fresh, StatxFlags::BASIC_STATS)?;
        let own_name = self.view_file.file_name().filter(|_| self.view_file.parent() == Some(path));
        let (mut names, mut is_complete) = (Vec::new(), is_settled(&attr_of(&stat, 0)));
        for entry in Dir::new(rustix::io::fcntl_dupfd_cloexec(&fd, 0)?)? {
            let name = entry?.file_name().to_owned();
            if matches!(name.as_bytes(), b"." | b"..") {
                continue;
            }
            if own_name == Some(os(name.as_bytes())) || patterns.iter().any(|pattern| matches(pattern, &name))
            {
                is_complete = false;
            } else {
                names.push(name);
            }
        }
        // A directory that changes while it is listed may give a name twice.
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(xxh3_128(name.as_bytes())));
        let ignores_case = ignores_case(&fd, &names);
        self.progress.listed(names.len() as u64);
        Ok(Listed { fd, stat, names, is_complete, ignores_case })
    }
}

/// Whether the directory has one of its names in the other case too, though it lists none twice so.
fn ignores_case(dir: &OwnedFd, names: &[CString]) -> bool {
    let swap = |&byte: &u8| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { byte };
    let lettered = names.iter().map(CString::as_bytes).find(|name| name.iter().any(u8::is_ascii_alphabetic));
    let probe = lettered.map(|name| name.iter().map(swap).collect::<Vec<u8>>());
    let mut seen = HashSet::new();
    probe.is_some_and(|probe| rustix::fs::statat(dir, probe, AtFlags::SYMLINK_NOFOLLOW).is_ok())
        && names.iter().all(|name| seen.insert(xxh3_128(&name.as_bytes().to_ascii_lowercase())))
}

/// `None` if the name has gone since it was listed.
fn examine(dir: &OwnedFd, name: &CString, root_device: u64) -> rustix::io::Result<Option<Node>> {
    // An NFS client would answer from attributes that may be a minute old.
    let fresh = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
    let stat = match rustix::fs::statx(dir, name, fresh, StatxFlags::BASIC_STATS) {
        Err(Errno::NOENT) => return Ok(None),
        stat => stat?,
    };
    let attr = attr_of(&stat, root_device);
    let target = match FileType::from_raw_mode(attr.mode) {
        FileType::Symlink => rustix::fs::readlinkat(dir, name, Vec::new())?.into_bytes().into(),
        _ => Box::default(),
    };
    let is_on_root_device = device_of(&stat) == root_device;
    Ok(Some(Node { name: name.as_bytes().into(), attr, is_on_root_device, target, ..Node::default() }))
}
