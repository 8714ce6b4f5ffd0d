//! Which source a copy came from, and whether a file's stamps still name its bytes at a later mount.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use foreread_fuse_shim::Nanos;

use crate::mount_table::{MountEntry, MountTable};

const SECOND: Nanos = 1_000_000_000;

/// The tool that packs an image chooses its times and inode numbers, and may choose the same for the next release.
const IMAGES: [&str; 13] = [
    "squashfs",
    "erofs",
    "iso9660",
    "udf",
    "cramfs",
    "romfs",
    "fuse.squashfuse",
    "fuse.squashfuse_ll",
    "fuse.snapfuse",
    "fuse.erofsfuse",
    "fuse.fuseiso",
    "fuse.archivemount",
    "fuse.ratarmount",
];
/// The server keeps a ctime that no client can set, though it may count in whole seconds.
const WITH_TRUE_CTIME: [&str; 5] = ["lustre", "gpfs", "beegfs", "ceph", "wekafs"];
/// Each mount is a file system of its own, whatever it is called.
const MADE_BY_MOUNTING: [&str; 3] = ["tmpfs", "ramfs", "overlay"];

/// What tells a file's versions apart, beside its size.
#[derive(Clone, Copy, Debug)]
pub struct Stamps {
    pub mtime: Nanos,
    pub ctime: Nanos,
    pub ino: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceIdentity {
    bytes: Vec<u8>,
    share_path: Vec<u8>,
    instance: Option<u64>,
    trust: Trust,
    stand_in_ino: Option<u64>,
}

/// Which stamps outlast a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trust {
    None,
    /// Those with a fraction of a second.
    Fine,
    /// Also whole seconds, if the ctime is later than the mtime and so is no mere copy of it.
    FineOrWithCtime,
    All,
}

impl SourceIdentity {
    /// `source` is resolved. A file system that is remote is not asked anything.
    pub fn of(source: &Path, mounts: &MountTable) -> SourceIdentity {
        let is_local = mounts.holding(source).is_some_and(|mount| !mount.is_remote());
        let usage = if is_local { rustix::fs::statvfs(source).ok() } else { None };
        SourceIdentity::with_fsid(source, mounts, usage.map_or(0, |usage| usage.f_fsid))
    }

    /// `fsid` comes from the file system's UUID, where it has one, and is 0 if unknown.
    fn with_fsid(source: &Path, mounts: &MountTable, fsid: u64) -> SourceIdentity {
        // In a chroot, no mount may hold the source.
        let unknown = MountEntry::default();
        let mount = mounts.holding(source).unwrap_or(&unknown);
        let inner_path: PathBuf =
            mount.inner_path(source).unwrap_or_else(|| source.into()).components().collect();
        let share_path = mount.source.join(&inner_path).into_os_string().into_vec();

        // A disk's device may be renamed at a reboot. A FUSE program may give all its mounts one name.
        let location = match fsid {
            0 if mount.fs_type.starts_with("fuse") => {
                [bytes_of(&mount.source), bytes_of(&mount.point)].join(&0)
            }
            0 => bytes_of(&mount.source).to_vec(),
            fsid => fsid.to_le_bytes().to_vec(),
        };
        // Inode numbers and times are the server's, under any version of NFS.
        let fs_type = if mount.fs_type == "nfs4" { "nfs" } else { &mount.fs_type };
        let stand_in = || {
            let names = [&mount.source, &mount.subtree, source].map(bytes_of);
            xxhash_rust::xxh3::xxh3_64(&names.join(&0))
        };
        SourceIdentity {
            bytes: [fs_type.as_bytes(), &location, bytes_of(&inner_path)].join(&0),
            share_path,
            instance: MADE_BY_MOUNTING.contains(&fs_type).then_some(fsid),
            trust: Trust::of(mount, fsid, mounts.has_mount_below(source)),
            stand_in_ino: mount.invents_inode_numbers().then(stand_in),
        }
    }

    /// They differ between two sources on one machine, and outlast a remount and a reboot. Cache directories store
    /// them.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// What other machines call the source too: its share and its path in that, as in `nas:/export/coco`.
    pub fn share_path(&self) -> &[u8] {
        &self.share_path
    }

    /// Tells apart file systems that no other mount shows, even under the same name, such as two of tmpfs.
    pub fn instance(&self) -> Option<u64> {
        self.instance
    }

    pub fn invents_inode_numbers(&self) -> bool {
        self.stand_in_ino.is_some()
    }

    /// The inode number by which another mount of this source knows a version, or `None` if there the same stamps
    /// could stand for other bytes. Where inode numbers are invented, one stand-in serves for all files.
    pub fn lasting_ino(&self, stamps: Stamps) -> Option<u64> {
        let is_fine = stamps.ctime % SECOND != 0;
        let is_trusted = match self.trust {
            Trust::None => false,
            Trust::Fine => is_fine,
            Trust::FineOrWithCtime => is_fine || stamps.ctime > stamps.mtime,
            Trust::All => true,
        };
        is_trusted.then_some(self.stand_in_ino.unwrap_or(stamps.ino))
    }
}

impl Trust {
    fn of(mount: &MountEntry, fsid: u64, has_mount_below: bool) -> Trust {
        let fs_type = mount.fs_type.as_str();
        let is_image = IMAGES.contains(&fs_type) || bytes_of(&mount.source).starts_with(b"/dev/loop");
        let is_anonymous = MADE_BY_MOUNTING.contains(&fs_type) && fsid == 0;
        if is_image || is_anonymous {
            Trust::None
        } else if mount.invents_inode_numbers() {
            Trust::Fine
        } else if WITH_TRUE_CTIME.contains(&fs_type) && !has_mount_below {
            Trust::All
        } else {
            Trust::FineOrWithCtime
        }
    }
}

fn bytes_of(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// `mount` is the type, the source and the options of a file system at /data.
    fn identity(mount: &str, source: &str, fsid: u64) -> SourceIdentity {
        let table = MountTable::parse(format!("2 1 0:4 / /data rw - {mount}").as_bytes());
        SourceIdentity::with_fsid(Path::new(source), &table, fsid)
    }

    #[test]
    fn a_source_keeps_its_identity_under_another_device_and_version() {
        let again = MountTable::parse(b"9 1 0:77 /coco /mnt rw - nfs4 nas:/export rw,vers=4.2");
        let again = SourceIdentity::with_fsid(Path::new("/mnt"), &again, 0);
        let first = identity("nfs nas:/export rw,vers=3", "/data/coco", 0);
        assert_eq!(Path::new(str::from_utf8(again.share_path()).unwrap()), "nas:/export/coco");
        assert_eq!(first.as_bytes(), b"nfs\0nas:/export\0coco");
        assert_eq!(first.as_bytes(), again.as_bytes());
        let disk = |device| identity(&format!("ext4 {device} rw"), "/data", 7).bytes;
        assert_eq!(disk("/dev/nvme0n1"), disk("/dev/nvme1n1"));
    }

    #[test]
    fn look_alikes_have_identities_of_their_own() {
        let elsewhere = MountTable::parse(b"2 1 0:4 / /other rw - fuse.s3fs s3fs rw");
        let all = [
            identity("nfs nas:/export rw", "/data/a", 0),
            identity("nfs nas:/export rw", "/data/b", 0),
            identity("nfs nas2:/export rw", "/data/a", 0),
            identity("tmpfs data rw", "/data", 1),
            identity("tmpfs data rw", "/data", 2),
            identity("fuse.s3fs s3fs rw", "/data", 0),
            SourceIdentity::with_fsid(Path::new("/other"), &elsewhere, 0),
        ];
        assert_eq!(all.iter().map(SourceIdentity::as_bytes).collect::<HashSet<_>>().len(), all.len());
    }

    #[test]
    fn only_stamps_that_tell_versions_apart_outlast_a_mount() {
        let fine = Stamps { mtime: SECOND + 5, ctime: SECOND + 5, ino: 3 };
        let with_ctime = Stamps { mtime: SECOND, ctime: 2 * SECOND, ino: 3 };
        let without_ctime = Stamps { mtime: SECOND, ctime: SECOND, ino: 3 };
        for (mount, fsid, expected) in [
            ("lustre 10.0.0.1@tcp:/fs rw", 0, [true, true, true]),
            (
                "lustre 10.0.0.1@tcp:/fs rw\n3 2 7:0 / /data/set ro - squashfs /dev/loop0 ro",
                0,
                [true, true, false],
            ),
            ("nfs4 nas:/export rw", 0, [true, true, false]),
            ("fuse.sshfs host:/data rw", 0, [true, true, false]),
            ("tmpfs none rw", 9, [true, true, false]),
            ("fuse.s3fs s3fs rw", 0, [true, false, false]),
            ("tmpfs none rw", 0, [false; 3]),
            ("erofs /dev/vdb ro", 9, [false; 3]),
            ("ext4 /dev/loop3 ro", 9, [false; 3]),
        ] {
            let source = identity(mount, "/data", fsid);
            let trusted =
                [fine, with_ctime, without_ctime].map(|stamps| source.lasting_ino(stamps).is_some());
            assert_eq!(trusted, expected, "{mount}");
        }
        assert_eq!(identity("nfs4 nas:/export rw", "/data", 0).lasting_ino(fine), Some(3));
        // Cache directories of format 1 hold this stand-in.
        let stand_in = xxhash_rust::xxh3::xxh3_64(b"bucket\0\0/data/a");
        assert_eq!(identity("fuse.gcsfuse bucket rw", "/data/a", 0).lasting_ino(fine), Some(stand_in));
    }
}
