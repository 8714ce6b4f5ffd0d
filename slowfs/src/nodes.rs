//! Maps the kernel's inodes and handles to files of the backing directory.
//!
//! An inode has the backing file's number, and is found again through the names that it was seen under, so
//! that a large dataset costs no descriptors. Entries go when the kernel forgets or releases them.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use fuser::{FileAttr, FileHandle, FileType, Generation, INodeNo};

/// Renames behind the mount can leave the recorded parents in a cycle.
const MAX_DEPTH: u32 = 256;

pub type Listing = Vec<(INodeNo, FileType, OsString)>;

/// A directory, and a name in it.
type Name = (INodeNo, OsString);

#[derive(Default)]
struct Node {
    names: Vec<Name>,
    lookups: u64,
    /// The threads whose open was refused for an outdated name, and that are about to try again.
    retrying: HashSet<u32>,
    shown: Shown,
    /// The file as it was when the kernel last dropped its pages.
    pages_of: Shown,
    /// Each read that is on its way holds a clone.
    reads: Arc<()>,
}

/// What the kernel has of an inode's attributes.
#[derive(Default, PartialEq)]
enum Shown {
    #[default]
    Nothing,
    /// The size and the ctime, which moves with every other attribute.
    Stamps(u64, i64, i64),
    /// An open found them outdated. NFS has the new ones in the open's reply, but FUSE must ask again.
    Outdated,
}

impl Shown {
    fn of(metadata: &Metadata) -> Shown {
        Shown::Stamps(metadata.len(), metadata.ctime(), metadata.ctime_nsec())
    }
}

pub struct Nodes {
    backing: PathBuf,
    nodes: HashMap<INodeNo, Node>,
    files: HashMap<FileHandle, (INodeNo, Arc<File>)>,
    /// Files that were unlinked while open, and the names that they have until they are closed.
    hidden: Vec<(INodeNo, PathBuf)>,
    pub listings: HashMap<FileHandle, Arc<Listing>>,
    handles_issued: u64,
}

impl Nodes {
    pub fn new(backing: PathBuf) -> Nodes {
        let (nodes, files, hidden, listings) = Default::default();
        Nodes { backing, nodes, files, hidden, listings, handles_issued: 0 }
    }

    /// Where the inode is now. An open file stays reachable after its last name has gone.
    pub fn find(&self, inode: INodeNo) -> io::Result<(PathBuf, Metadata)> {
        if let Some(found) = self.find_by_name(inode, MAX_DEPTH) {
            return Ok(found);
        }
        let (_, file) = self.files.values().find(|(of, _)| *of == inode).ok_or(rustix::io::Errno::STALE)?;
        Ok((format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into(), file.metadata()?))
    }

    fn find_by_name(&self, inode: INodeNo, depth: u32) -> Option<(PathBuf, Metadata)> {
        if inode == INodeNo::ROOT {
            return Some((self.backing.clone(), fs::metadata(&self.backing).ok()?));
        }
        self.nodes.get(&inode)?.names.iter().rev().find_map(|name| self.find_at(inode, name, depth))
    }

    fn find_at(&self, inode: INodeNo, name: &Name, depth: u32) -> Option<(PathBuf, Metadata)> {
        let (parent, name) = name;
        let path = self.find_by_name(*parent, depth.checked_sub(1)?)?.0.join(name);
        let metadata = fs::symlink_metadata(&path).ok()?;
        (metadata.ino() == inode.0).then_some((path, metadata))
    }

    /// FUSE does not say by which name a file is opened. So if any of its names has gone, the open gets ESTALE,
    /// upon which the kernel looks the path up again and tries once more.
    pub fn check_names(&mut self, inode: INodeNo, thread: u32) -> io::Result<()> {
        let is_gone = |name| self.find_at(inode, name, MAX_DEPTH).is_none();
        let has_lost_name = self.nodes.get(&inode).is_some_and(|node| node.names.iter().any(is_gone));
        let Some(node) = self.nodes.get_mut(&inode) else { return Ok(()) };
        let is_second_try = node.retrying.remove(&thread);
        if has_lost_name && !is_second_try {
            node.retrying.insert(thread);
            return Err(rustix::io::Errno::STALE.into());
        }
        Ok(())
    }

    /// Notes that the kernel is being given these attributes.
    pub fn note_shown(&mut self, inode: INodeNo, metadata: &Metadata) {
        self.nodes.entry(inode).or_default().shown = Shown::of(metadata);
    }

    /// Whether the kernel was given other attributes than the inode has now.
    pub fn check_outdated(&mut self, inode: INodeNo) -> io::Result<bool> {
        let (_, metadata) = self.find(inode)?;
        let node = self.nodes.entry(inode).or_default();
        if node.shown != Shown::of(&metadata) {
            node.shown = Shown::Outdated;
        }
        Ok(node.shown == Shown::Outdated)
    }

    pub fn is_outdated(&self, inode: INodeNo) -> bool {
        self.nodes.get(&inode).is_some_and(|node| node.shown == Shown::Outdated)
    }

    pub fn backing(&self) -> &Path {
        &self.backing
    }

    /// Records a name of the inode. `lookups` is how many references the kernel takes with it.
    pub fn name(&mut self, metadata: &Metadata, parent: INodeNo, name: &OsStr, lookups: u64) {
        let node = self.nodes.entry(INodeNo(metadata.ino())).or_default();
        node.lookups += lookups;
        if metadata.is_dir() || metadata.nlink() == 1 {
            node.names.clear();
        }
        node.names.retain(|(p, n)| (*p, n.as_os_str()) != (parent, name));
        node.names.push((parent, name.to_owned()));
    }

    pub fn forget(&mut self, inode: INodeNo, lookups: u64) {
        if let Some(node) = self.nodes.get_mut(&inode) {
            node.lookups = node.lookups.saturating_sub(lookups);
            if node.lookups == 0 {
                self.nodes.remove(&inode);
            }
        }
    }

    pub fn new_handle(&mut self) -> FileHandle {
        self.handles_issued += 1;
        FileHandle(self.handles_issued)
    }

    pub fn open(&mut self, inode: INodeNo, file: File) -> FileHandle {
        let handle = self.new_handle();
        self.files.insert(handle, (inode, Arc::new(file)));
        handle
    }

    /// The inode counts as being read for as long as the result is held.
    pub fn begin_read(&self, inode: INodeNo) -> Option<Arc<()>> {
        self.nodes.get(&inode).map(|node| node.reads.clone())
    }

    /// Whether an open leaves the kernel its pages. Dropping them while some are on their way would have those sent
    /// twice, which NFS does only for a file that has changed.
    pub fn keeps_pages_at_open(&mut self, inode: INodeNo, metadata: &Metadata) -> bool {
        let Some(node) = self.nodes.get_mut(&inode) else { return false };
        let before = std::mem::replace(&mut node.pages_of, Shown::of(metadata));
        before == node.pages_of && Arc::strong_count(&node.reads) > 1
    }

    pub fn file(&self, handle: FileHandle) -> io::Result<Arc<File>> {
        Ok(self.files.get(&handle).ok_or(rustix::io::Errno::BADF)?.1.clone())
    }

    pub fn release(&mut self, handle: FileHandle) {
        if let Some((inode, _)) = self.files.remove(&handle)
            && !self.is_open(inode)
        {
            for (_, path) in self.hidden.extract_if(.., |(of, _)| *of == inode) {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn is_open(&self, inode: INodeNo) -> bool {
        self.files.values().any(|(of, _)| *of == inode)
    }

    /// Gives an open file a `.nfs` name until its last close. False if it is not open.
    pub fn hide_if_open(&mut self, path: &Path) -> io::Result<bool> {
        let inode = INodeNo(fs::symlink_metadata(path)?.ino());
        if !self.is_open(inode) {
            return Ok(false);
        }
        let hidden = path.with_file_name(format!(".nfs{:016x}", self.new_handle().0));
        fs::rename(path, &hidden)?;
        self.hidden.push((inode, hidden));
        Ok(true)
    }

    pub fn release_all(&mut self) {
        self.files.clear();
    }
}

/// Tells a new file from an earlier one that had its inode number.
pub fn generation(metadata: &Metadata) -> Generation {
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Generation(born.map_or(0, |age| u64::from(age.as_nanos() as u32)))
}

pub fn attributes(inode: INodeNo, metadata: &Metadata) -> FileAttr {
    let changed = std::time::Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
    FileAttr {
        ino: inode,
        size: metadata.len(),
        blocks: metadata.blocks(),
        atime: metadata.accessed().unwrap_or(UNIX_EPOCH),
        mtime: metadata.modified().unwrap_or(UNIX_EPOCH),
        ctime: UNIX_EPOCH + changed,
        crtime: UNIX_EPOCH,
        kind: FileType::from_std(metadata.file_type()).unwrap_or(FileType::RegularFile),
        perm: (metadata.mode() & 0o7777) as u16,
        nlink: metadata.nlink() as u32,
        uid: metadata.uid(),
        gid: metadata.gid(),
        rdev: metadata.rdev() as u32,
        blksize: metadata.blksize() as u32,
        flags: 0,
    }
}
