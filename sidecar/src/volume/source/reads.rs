//! Reads of an open file, through the page cache or past it.

use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};

use bytes::Bytes;
use rustix::fs::{Advice, OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, Result};

/// The kernel reads ahead no more than a mount's own window for one piece of advice, and this is the default.
pub const ONE_REQUEST: u64 = 128 << 10;
/// What direct I/O may ask of a buffer's address and length.
const ALIGNMENT: usize = 4096;

/// Sends for a whole range at once. A plain read would ask for one window after another.
pub fn ask_for(fd: &OwnedFd, offset: u64, len: u64) {
    for start in (0..len).step_by(ONE_REQUEST as usize) {
        let piece = NonZeroU64::new(ONE_REQUEST.min(len - start));
        let _ = rustix::fs::fadvise(fd, offset + start, piece, Advice::WillNeed);
    }
}

/// Frees the source's own copy of a range in RAM.
pub fn drop_pages(fd: &OwnedFd, offset: u64, len: u64) {
    let _ = rustix::fs::fadvise(fd, offset, NonZeroU64::new(len), Advice::DontNeed);
}

/// Reads `len` bytes, or up to the end of the file.
pub fn read_at(fd: impl AsFd, offset: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let at = offset + bytes.len() as u64;
        match rustix::io::pread(&fd, rustix::buffer::spare_capacity(&mut bytes), at) {
            Ok(0) => break,
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    bytes.truncate(len);
    Ok(bytes)
}

/// Reads a whole file by direct I/O, which spares a copy and its pages. It gives more than `size` bytes if the
/// file has grown, and `None` where the source does not take such a read. No one else may be using `fd`.
pub fn read_past_pages(fd: &OwnedFd, size: usize) -> Option<Bytes> {
    let flags = fcntl_getfl(fd).ok()?;
    fcntl_setfl(fd, flags | OFlags::DIRECT).ok()?;
    let len = (size + 1).next_multiple_of(ALIGNMENT);
    let mut buffer = Vec::<u8>::with_capacity(len + ALIGNMENT);
    let start = buffer.as_ptr().align_offset(ALIGNMENT);
    buffer.resize(start, 0);
    let read = rustix::io::pread(fd, &mut buffer.spare_capacity_mut()[..len], 0).map(|(read, _)| read.len());
    fcntl_setfl(fd, flags).ok()?;
    let read = read.ok().filter(|&read| read >= size)?;
    // SAFETY: the kernel has written the `read` bytes that follow the first `start`.
    unsafe { buffer.set_len(start + read) };
    Some(Bytes::from(buffer).slice(start..))
}
