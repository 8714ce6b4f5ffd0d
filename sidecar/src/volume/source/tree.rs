//! System calls on the source's tree. No path follows a symlink, so one swapped in cannot lead outside.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foreread_fuse_shim::{Attr, Errno, FileType, Nanos};
use parking_lot::RwLock;
use rustix::fs::{AtFlags, FsWord, Mode, OFlags, RawDir, ResolveFlags, StatxFlags, StatxTimestamp};
use rustix::io::Result;

/// The most that the kernel's FUSE client asks for at once.
const LISTING_BUFFER_BYTES: usize = 128 << 10;
/// ext4, XFS, Btrfs, tmpfs, ZFS, F2FS and overlayfs: here inotify sees every change.
const LOCAL_FILE_SYSTEMS: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x2fc1_2fc1, 0xf2f5_2010, 0x794c_7630];

pub struct SourceTree {
    path: PathBuf,
    file_system: FsWord,
    root: RwLock<Root>,
}

#[derive(Clone)]
struct Root {
    fd: Arc<OwnedFd>,
    device: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// What the source's mount shows, which may come from its attribute cache.
    AsShown,
    /// What its server says now.
    FromServer,
}

impl Root {
    fn open(path: &Path) -> Result<(Root, FsWord)> {
        let fd = rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let local = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let stat = rustix::fs::statx(&fd, "", local, StatxFlags::empty())?;
        let (device, file_system) = (device_of(&stat), rustix::fs::fstatfs(&fd)?.f_type);
        Ok((Root { fd: Arc::new(fd), device }, file_system))
    }
}

impl SourceTree {
    pub fn new(path: &Path) -> Result<SourceTree> {
        let (root, file_system) = Root::open(path)?;
        Ok(SourceTree { path: path.into(), file_system, root: RwLock::new(root) })
    }

    pub fn is_local(&self) -> bool {
        LOCAL_FILE_SYSTEMS.contains(&(self.file_system as u32))
    }

    /// Opens a path below the root, which is the empty path.
    pub fn open(&self, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let root = self.root.read().fd.clone();
        match open_beneath(&root, path, flags, mode) {
            // The source may have been mounted anew. The bare directory under it must not pass for it.
            Err(errno @ (Errno::STALE | Errno::NOTCONN)) => match Root::open(&self.path) {
                Ok((root, file_system)) if file_system == self.file_system => {
                    *self.root.write() = root.clone();
                    open_beneath(&root.fd, path, flags, mode)
                }
                _ => Err(errno),
            },
            result => result,
        }
    }

    /// A descriptor that only names the file, and asks nothing of it.
    pub fn locate(&self, path: &[u8]) -> Result<OwnedFd> {
        self.open(path, OFlags::PATH, Mode::empty())
    }

    pub fn stat_path(&self, path: &[u8]) -> Result<Attr> {
        self.stat(self.locate(path)?)
    }

    pub fn stat(&self, fd: impl AsFd) -> Result<Attr> {
        self.statx(fd, AtFlags::empty(), StatxFlags::BASIC_STATS)
    }

    /// As `stat`, for a file that was just read. It leaves out the atime, which would cost a round trip.
    pub fn stat_after_read(&self, fd: impl AsFd, freshness: Freshness) -> Result<Attr> {
        let sync =
            if freshness == Freshness::FromServer { AtFlags::STATX_FORCE_SYNC } else { AtFlags::empty() };
        self.statx(fd, sync, StatxFlags::SIZE | StatxFlags::MTIME | StatxFlags::CTIME | StatxFlags::INO)
    }

    fn statx(&self, fd: impl AsFd, flags: AtFlags, wanted: StatxFlags) -> Result<Attr> {
        let stat = rustix::fs::statx(fd, "", flags | AtFlags::EMPTY_PATH, wanted)?;
        // A snapshot is a device of its own, with the same inode numbers. The root's device is left out,
        // as its number changes from one mount to the next.
        let device = Some(device_of(&stat)).filter(|&device| device != self.root.read().device);
        let (major, minor) = (stat.stx_rdev_major, stat.stx_rdev_minor);
        Ok(Attr {
            ino: stat.stx_ino ^ device.map_or(0, |device| xxhash_rust::xxh3::xxh3_64(&device.to_le_bytes())),
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            atime: nanos(stat.stx_atime),
            mtime: nanos(stat.stx_mtime),
            ctime: nanos(stat.stx_ctime),
            mode: stat.stx_mode.into(),
            nlink: stat.stx_nlink,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            rdev: (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12),
        })
    }

    /// Tells `found` each name but `.` and `..`, in the source's order. Returns the directory's attributes.
    pub fn list(&self, path: &[u8], mut found: impl FnMut(&[u8], FileType) -> Result<()>) -> Result<Attr> {
        let dir = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())?;
        let attr = self.stat(&dir)?;
        let mut buffer: Box<[MaybeUninit<u8>]> = Box::new_uninit_slice(LISTING_BUFFER_BYTES);
        let mut entries = RawDir::new(&dir, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            let kind = match entry.file_type() {
                _ if name == b"." || name == b".." => continue,
                FileType::Unknown => match rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => continue,
                    stat => FileType::from_raw_mode(stat?.st_mode),
                },
                kind => kind,
            };
            found(name, kind)?;
        }
        Ok(attr)
    }
}

/// A path to exactly this descriptor's file, for the calls that take no such descriptor.
pub fn path_to(fd: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

pub fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    if dir.is_empty() { name.to_vec() } else { [dir, b"/", name].concat() }
}

fn device_of(stat: &rustix::fs::Statx) -> u64 {
    rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor)
}

fn nanos(time: StatxTimestamp) -> Nanos {
    time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into())
}

fn open_beneath(root: &OwnedFd, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    if path.is_empty() {
        // Opening "." would need the right to search the root.
        return match flags.contains(OFlags::PATH) {
            true => rustix::io::fcntl_dupfd_cloexec(root, 0),
            false => rustix::fs::openat(root, ".", flags, mode),
        };
    }
    match rustix::fs::openat2(root, path, flags, mode, ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH) {
        // Linux before 5.6, or a path longer than the kernel takes at once.
        Err(Errno::NOSYS | Errno::NAMETOOLONG) => open_step_by_step(root, path, flags, mode),
        result => result,
    }
}

fn open_step_by_step(root: &OwnedFd, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    let step = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut names = path.split(|&byte| byte == b'/');
    let last = names.next_back().unwrap_or_default();
    let mut dir = None;
    for name in names {
        dir = Some(rustix::fs::openat(dir.as_ref().unwrap_or(root), name, step, Mode::empty())?);
    }
    rustix::fs::openat(dir.as_ref().unwrap_or(root), last, flags, mode)
}
