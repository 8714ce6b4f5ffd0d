//! A file's attributes, from what `statx` says of it.

use foreread_fuse_shim::{Attr, Nanos};
use rustix::fs::{Statx, StatxTimestamp};

pub fn device_of(stat: &Statx) -> u64 {
    rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor)
}

/// `root_device` is that of the source's root.
pub fn attr_of(stat: &Statx, root_device: u64) -> Attr {
    // A snapshot is a device of its own, with the same inode numbers. The root's device is left out,
    // as its number changes from one mount to the next.
    let device = Some(device_of(stat)).filter(|&device| device != root_device);
    let (major, minor) = (stat.stx_rdev_major, stat.stx_rdev_minor);
    Attr {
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
    }
}

fn nanos(time: StatxTimestamp) -> Nanos {
    time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into())
}
