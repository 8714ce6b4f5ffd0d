//! What the NAS does with a request once it has arrived.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{FileAttr, FileHandle, FileType, Generation, INodeNo, Notifier, TimeOrNow};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};

use crate::Behaviour;
use crate::caller::Caller;
use crate::nodes::{Listing, Nodes, attributes, generation};

/// One request's view of the server.
pub struct Server {
    pub nodes: Arc<Mutex<Nodes>>,
    pub behaviour: Behaviour,
    pub caller: Caller,
    pub thread: u32,
    pub kernel: Arc<OnceLock<Notifier>>,
}

pub struct Entry {
    pub ttl: Duration,
    pub attributes: FileAttr,
    pub generation: Generation,
}

pub struct Changes {
    pub mode: Option<u32>,
    pub owner: (Option<u32>, Option<u32>),
    pub size: Option<u64>,
    pub times: (Option<TimeOrNow>, Option<TimeOrNow>),
    pub handle: Option<FileHandle>,
}

impl Server {
    pub fn path(&self, inode: INodeNo) -> io::Result<PathBuf> {
        Ok(self.nodes.lock().find(inode)?.0)
    }

    pub fn child(&self, parent: INodeNo, name: &OsStr) -> io::Result<PathBuf> {
        let directory = self.path(parent)?;
        if self.behaviour.ignore_case
            && let Some(entry) =
                fs::read_dir(&directory)?.flatten().find(|entry| entry.file_name().eq_ignore_ascii_case(name))
        {
            return Ok(entry.path());
        }
        Ok(directory.join(name))
    }

    /// Runs `action` on the inode's path, as the caller.
    pub fn on<T>(&self, inode: INodeNo, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let path = self.path(inode)?;
        self.caller.act(|| action(&path))
    }

    /// What NFS does at each open: it checks the name, and has the kernel drop attributes that are out of date.
    pub fn revalidate(&self, inode: INodeNo) -> io::Result<()> {
        if self.behaviour.attribute_cache.is_zero() {
            return Ok(());
        }
        self.nodes.lock().check_names(inode, self.thread)?;
        let is_outdated = self.nodes.lock().check_outdated(inode)?;
        match self.kernel.get() {
            // A negative offset spares the pages, whose locks a waiting reader may hold.
            Some(kernel) if is_outdated => kernel.inval_inode(inode, -1, 0),
            _ => Ok(()),
        }
    }

    /// Like [`Server::on`], for what [`Behaviour::denied`] refuses.
    pub fn on_allowed<T>(
        &self,
        inode: INodeNo,
        action: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        let backing = self.nodes.lock().backing().to_owned();
        self.on(inode, |path| {
            if self.behaviour.denied.iter().any(|denied| backing.join(denied) == path) {
                return Err(rustix::io::Errno::ACCESS.into());
            }
            action(path)
        })
    }

    /// Runs `make` on a name as the caller, and then looks the name up.
    pub fn entry(
        &self,
        parent: INodeNo,
        name: &OsStr,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<Entry> {
        let path = self.child(parent, name)?;
        let metadata = self.caller.act(|| make(&path).and_then(|()| fs::symlink_metadata(&path)))?;
        self.nodes.lock().name(&metadata, parent, path.file_name().unwrap_or(name), 1);
        Ok(self.describe(INodeNo(metadata.ino()), &metadata))
    }

    pub fn stat(&self, inode: INodeNo) -> io::Result<Entry> {
        let (_, metadata) = self.nodes.lock().find(inode)?;
        Ok(self.describe(inode, &metadata))
    }

    pub fn describe(&self, inode: INodeNo, metadata: &Metadata) -> Entry {
        self.nodes.lock().note_shown(inode, metadata);
        let mut attributes = attributes(inode, metadata);
        if self.behaviour.no_ctime {
            attributes.ctime = attributes.mtime;
        }
        if self.behaviour.whole_seconds {
            for time in [&mut attributes.mtime, &mut attributes.ctime] {
                let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
                *time = UNIX_EPOCH + Duration::from_secs(seconds);
            }
        }
        Entry { ttl: self.behaviour.attribute_cache, attributes, generation: generation(metadata) }
    }

    pub fn change(&self, inode: INodeNo, changes: Changes) -> io::Result<Entry> {
        let file = changes.handle.map(|handle| self.nodes.lock().file(handle)).transpose()?;
        self.on(inode, |path| {
            let is_link = path.is_symlink() && !path.starts_with("/proc");
            let follow = if is_link { AtFlags::SYMLINK_NOFOLLOW } else { AtFlags::empty() };
            match changes.owner {
                (None, None) => {}
                (user, group) if is_link => std::os::unix::fs::lchown(path, user, group)?,
                (user, group) => std::os::unix::fs::chown(path, user, group)?,
            }
            if let Some(mode) = changes.mode {
                fs::set_permissions(path, Permissions::from_mode(mode))?;
            }
            match (changes.size, file) {
                (Some(size), Some(file)) => file.set_len(size)?,
                (Some(size), None) => File::options().write(true).open(path)?.set_len(size)?,
                (None, _) => {}
            }
            let (last_access, last_modification) = (timespec(changes.times.0), timespec(changes.times.1));
            Ok(rustix::fs::utimensat(CWD, path, &Timestamps { last_access, last_modification }, follow)?)
        })?;
        self.stat(inode)
    }

    pub fn rename(&self, from: (INodeNo, &OsStr), to: (INodeNo, &OsStr)) -> io::Result<()> {
        let (old, new) = (self.child(from.0, from.1)?, self.child(to.0, to.1)?);
        self.caller.act(|| fs::rename(&old, &new))?;
        self.nodes.lock().name(&fs::symlink_metadata(&new)?, to.0, new.file_name().unwrap_or(to.1), 0);
        Ok(())
    }

    pub fn list(&self, inode: INodeNo) -> io::Result<Listing> {
        let mut listing = [".", ".."].map(|name| (inode, FileType::Directory, name.into())).to_vec();
        for entry in self.on_allowed(inode, |path| fs::read_dir(path))? {
            let entry = entry?;
            if !(self.behaviour.hide_snapshots && entry.file_name() == ".snapshot") {
                let kind = FileType::from_std(entry.file_type()?).unwrap_or(FileType::RegularFile);
                listing.push((INodeNo(entry.ino()), kind, entry.file_name()));
            }
        }
        Ok(listing)
    }
}

pub fn open(path: &Path, flags: i32, mode: u32) -> io::Result<File> {
    let kept = OFlags::RWMODE | OFlags::APPEND | OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC;
    let flags = OFlags::from_bits_retain(flags as u32) & kept | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::from_raw_mode(mode))?.into())
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(TimeOrNow::SpecificTime(time)) => {
            let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
            Timespec { tv_sec: since.as_secs() as i64, tv_nsec: since.subsec_nanos().into() }
        }
    }
}
