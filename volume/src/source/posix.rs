//! The source as a mounted file system. No path follows a symlink, so one swapped in cannot lead outside.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreread_fuse_shim::{Attr, Errno, FileType, is_linux_before};
use foreread_host::mount_table::{MountEntry, MountTable};
use foreread_host::paths::shown;
use foreread_host::source_identity::{SourceIdentity, Stamps};
use foreread_host::stat::{attr_of, device_of};
use parking_lot::RwLock;
use rustix::fs::{AtFlags, Mode, OFlags, RawDir, ResolveFlags, StatxFlags};
use rustix::io::Result;

use super::{Change, Freshness, ReadMode, Source, SourceFile};
use crate::version::Version;

/// The most that the kernel's FUSE client asks for at once.
const LISTING_BUFFER_BYTES: usize = 128 << 10;
/// Just over NFS_READDIR_CACHE_USAGE_THRESHOLD in fs/nfs/dir.c.
const STATS_FOR_READDIRPLUS: usize = 9;
/// On these, inotify sees every change.
const LOCAL_FILE_SYSTEMS: [&str; 7] = ["ext4", "xfs", "btrfs", "tmpfs", "zfs", "f2fs", "overlay"];

pub struct Posix {
    path: PathBuf,
    /// The mount that held the path at the start.
    first_mount: Option<MountEntry>,
    /// `None` while the NAS is not mounted.
    root: RwLock<Option<Root>>,
    root_device: AtomicU64,
    /// That of the latest mount.
    identity: RwLock<SourceIdentity>,
    is_paged: OnceLock<bool>,
    block_size: AtomicU32,
    has_shown_own_stamps: AtomicBool,
}

#[derive(Clone)]
struct Root {
    fd: Arc<OwnedFd>,
    mount_id: u64,
}

impl Posix {
    pub fn new(path: &Path) -> anyhow::Result<Posix> {
        let mounts = MountTable::read()?;
        let source = Posix {
            path: path.into(),
            first_mount: mounts.holding(path).cloned(),
            root: RwLock::default(),
            root_device: 0.into(),
            identity: RwLock::new(SourceIdentity::of(path, &mounts)),
            is_paged: OnceLock::new(),
            block_size: 4096.into(),
            has_shown_own_stamps: false.into(),
        };
        source.open_root(source.first_mount.as_ref())?;
        Ok(source)
    }

    pub fn is_local(&self) -> bool {
        self.first_mount.as_ref().is_some_and(|mount| LOCAL_FILE_SYSTEMS.contains(&mount.fs_type.as_str()))
    }

    /// Moves to whatever mount is at the source's path now, and returns its id.
    pub fn follow_mount(&self) -> Option<u64> {
        self.follow(false).map(|root| root.mount_id)
    }

    pub fn problem(&self) -> Option<String> {
        let is_missing = self.root.read().is_none();
        is_missing.then(|| {
            format!("the source is no longer mounted at {}; mount it there again", shown(&self.path))
        })
    }

    pub fn identity(&self) -> SourceIdentity {
        self.identity.read().clone()
    }

    /// The size of buffer that the source recommends for its files.
    pub fn block_size(&self) -> u32 {
        self.block_size.load(Relaxed)
    }

    /// Whether closing one descriptor of a file sends what was written through another, as on any kernel file system.
    /// Mounts of object stores, and sshfs, keep each descriptor's writes apart. They are told by their stamps, which
    /// are all the same or in whole seconds.
    pub fn flushes_by_file(&self) -> bool {
        let is_fuse = self.first_mount.as_ref().is_none_or(|mount| mount.fs_type.starts_with("fuse"));
        !is_fuse || self.has_shown_own_stamps.load(Relaxed)
    }

    fn open_root(&self, mount: Option<&MountEntry>) -> Result<Root> {
        let fd =
            rustix::fs::open(&self.path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let stat =
            rustix::fs::statx(&fd, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        self.root_device.store(device_of(&stat), Relaxed);
        let root = Root { fd: Arc::new(fd), mount_id: mount.map_or(0, |mount| mount.id) };
        let _old = self.root.write().replace(root.clone());
        Ok(root)
    }

    /// The root at the source's path now. It is opened again if another mount holds it, or if it `is_stale`.
    fn follow(&self, is_stale: bool) -> Option<Root> {
        let root = self.root.read().clone();
        let Ok(mounts) = MountTable::read() else { return root };
        // A foreread mount there is this one, mounted in place.
        let mount = mounts.holding(&self.path).filter(|mount| !mount.is_foreread());
        let (Some(mount), Some(first)) = (mount, &self.first_mount) else { return root };
        if !is_stale && root.as_ref().is_some_and(|root| root.mount_id == mount.id) {
            return root;
        }
        // The bare directory under an unmounted NAS must not pass for it.
        let is_bare = !mount.point.starts_with(&first.point) && !mount.is_remote();
        if !is_bare {
            let identity = SourceIdentity::of(&self.path, &mounts);
            *self.identity.write() = identity;
        }
        let opened = if is_bare { None } else { self.open_root(Some(mount)).ok() };
        if opened.is_none() {
            let _old = self.root.write().take();
        }
        opened
    }
}

impl Source for Posix {
    fn open(&self, path: &[u8], flags: OFlags) -> Result<SourceFile> {
        let root = self.root.read().clone();
        let root = root.or_else(|| self.follow(true)).ok_or(Errno::NOTCONN)?;
        let fd = match open_beneath(&root.fd, path, flags) {
            // The export may have been made anew.
            Err(errno @ (Errno::STALE | Errno::NOTCONN)) => {
                open_beneath(&self.follow(true).ok_or(errno)?.fd, path, flags)
            }
            result => result,
        }?;
        Ok(SourceFile::new(fd, path))
    }

    fn stat(&self, file: &SourceFile, freshness: Freshness) -> Result<Attr> {
        let sync = match freshness {
            Freshness::AsShown => AtFlags::empty(),
            Freshness::FromServer => AtFlags::STATX_FORCE_SYNC,
        };
        // The access time comes as the client last knew it. To ask for it would cost a round trip after each read.
        let wanted = StatxFlags::BASIC_STATS - StatxFlags::ATIME;
        let stat = rustix::fs::statx(&file.fd, "", sync | AtFlags::EMPTY_PATH, wanted)?;
        if FileType::from_raw_mode(stat.stx_mode.into()).is_file() && stat.stx_blksize != self.block_size() {
            self.block_size.store(stat.stx_blksize, Relaxed);
        }
        let times = [stat.stx_atime, stat.stx_mtime, stat.stx_ctime].map(|time| time.tv_nsec);
        if !self.has_shown_own_stamps.load(Relaxed) && !times.contains(&0) && times != [times[0]; 3] {
            self.has_shown_own_stamps.store(true, Relaxed);
        }
        Ok(attr_of(&stat, self.root_device.load(Relaxed)))
    }

    fn read(&self, file: &SourceFile, range: Range<u64>, mode: ReadMode) -> Result<Bytes> {
        // A local disk gains nothing from direct I/O.
        let mode = if mode == ReadMode::Direct && self.is_local() { ReadMode::Exact } else { mode };
        super::reads::read(&file.fd, range, mode, &self.is_paged)
    }

    fn list(&self, dir: &SourceFile, found: &mut dyn FnMut(&[u8], FileType) -> Result<()>) -> Result<()> {
        let dir = &dir.fd;
        let mut buffer: Box<[MaybeUninit<u8>]> = Box::new_uninit_slice(LISTING_BUFFER_BYTES);
        let mut entries = RawDir::new(dir, &mut buffer);
        let omits_types = self.first_mount.as_ref().is_some_and(omits_types);
        let mut last = Vec::new();
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            let kind = match entry.file_type() {
                _ if name == b"." || name == b".." => continue,
                FileType::Unknown => match rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => continue,
                    stat => FileType::from_raw_mode(stat?.st_mode),
                },
                kind => kind,
            };
            found(name, kind)?;
            if omits_types {
                name.clone_into(&mut last);
                if entries.is_buffer_empty() {
                    ask_for_types(dir, &last);
                }
            }
        }
        Ok(())
    }

    fn change(&self, file: &SourceFile, change: Change) -> Result<usize> {
        change.apply(file)
    }

    fn lasting_version(&self, version: Version) -> Option<Version> {
        let Version { mtime, ctime, ino, .. } = version;
        let ino = self.identity.read().lasting_ino(Stamps { mtime, ctime, ino })?;
        Some(Version { ino, ..version })
    }
}

/// Whether its listings lack the types of entries, unless `ask_for_types` is called. NFS v4 has them by Linux 6.12.
fn omits_types(mount: &MountEntry) -> bool {
    mount.fs_type == "nfs" || (mount.fs_type == "nfs4" && is_linux_before([6, 12]))
}

/// Makes Linux's NFS client list the next entries with their types, which would otherwise cost a round trip each.
/// It does that for a program that has just called `stat` in the directory. These calls need no answer from the server.
fn ask_for_types(dir: &OwnedFd, listed: &[u8]) {
    for _ in 0..STATS_FOR_READDIRPLUS {
        let _ = rustix::fs::statx(
            dir,
            listed,
            AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC,
            StatxFlags::TYPE,
        );
    }
}

pub fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    if dir.is_empty() { name.to_vec() } else { [dir, b"/", name].concat() }
}

pub fn parent_of(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}

fn open_beneath(root: &OwnedFd, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let (flags, mode) = (flags | OFlags::CLOEXEC | OFlags::NOFOLLOW, Mode::empty());
    if path.is_empty() {
        // Opening "." would need the right to search the root.
        return match flags.contains(OFlags::PATH) {
            true => rustix::io::fcntl_dupfd_cloexec(root, 0),
            false => rustix::fs::openat(root, ".", flags, mode),
        };
    }
    match rustix::fs::openat2(root, path, flags, mode, ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH) {
        // Linux before 5.6, an older seccomp profile, or a path longer than the kernel takes at once.
        Err(Errno::NOSYS | Errno::PERM | Errno::NAMETOOLONG) => open_step_by_step(root, path, flags),
        result => result,
    }
}

fn open_step_by_step(root: &OwnedFd, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let step = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut names = path.split(|&byte| byte == b'/');
    let last = names.next_back().unwrap_or_default();
    let mut dir = None;
    for name in names {
        dir = Some(rustix::fs::openat(dir.as_ref().unwrap_or(root), name, step, Mode::empty())?);
    }
    rustix::fs::openat(dir.as_ref().unwrap_or(root), last, flags, Mode::empty())
}
