//! Reads of an open file, through the page cache or past it.

use std::cmp::Reverse;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use bytes::Bytes;
use rustix::fs::{Advice, OFlags, fcntl_setfl};
use rustix::io::{Errno, Result};

/// The kernel reads ahead no more than a mount's own window for one piece of advice, and this is the default.
pub const ONE_REQUEST: u64 = 128 << 10;
pub const PAGE: u64 = 4096;
/// What direct I/O may ask of a buffer's address and length.
const ALIGNMENT: usize = PAGE as usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadMode {
    /// As a program would, with the source's page cache and its own read-ahead.
    Natural,
    /// This range and no more, asked for all at once.
    Exact,
    /// As `Exact`, but it leaves no pages in the source's cache, as the bytes are kept elsewhere.
    Transient,
    /// From the start of the file, by direct I/O where the source takes it, which spares a copy and its pages.
    Direct,
}

/// `is_paged` keeps whether the source's reads go through its page cache, once a read has told.
pub fn read(fd: &OwnedFd, range: Range<u64>, mode: ReadMode, is_paged: &OnceLock<bool>) -> Result<Bytes> {
    let (offset, len) = (range.start, range.end - range.start);
    if mode == ReadMode::Direct
        && let Some(bytes) = read_direct(fd, len as usize)
    {
        return Ok(bytes);
    }
    let advise = |offset, len, advice| _ = rustix::fs::fadvise(fd, offset, NonZeroU64::new(len), advice);
    // This sends for the whole range at once, in requests as large as the mount makes them. A plain read would ask
    // for one window after another, and for more beyond. Where reads bypass the page cache, it would fetch everything twice.
    let find_out = || leaves_page(fd, offset).map(|leaves| *is_paged.get_or_init(|| leaves));
    let needs_advice = match mode {
        ReadMode::Natural => false,
        ReadMode::Direct => len > ONE_REQUEST,
        ReadMode::Exact | ReadMode::Transient => true,
    };
    if needs_advice && is_paged.get().copied().or_else(find_out) != Some(false) {
        // Each piece of advice covers as much as one of the mount's requests, whose size is not known. So the starts
        // of the halves come before those of the quarters, and most find their pages on the way already.
        let mut pieces: Vec<u64> = (0..len.div_ceil(ONE_REQUEST)).collect();
        pieces.sort_by_key(|piece| Reverse(piece.trailing_zeros()));
        for start in pieces.into_iter().map(|piece| offset + piece * ONE_REQUEST) {
            advise(start, range.end - start, Advice::WillNeed);
        }
    }
    let bytes = read_at(fd, offset, len as usize)?;
    if mode == ReadMode::Transient {
        advise(offset, len, Advice::DontNeed);
    }
    Ok(bytes.into())
}

/// Whether a read at `offset` leaves its page in the cache. `None` if there is nothing to read there.
fn leaves_page(fd: &OwnedFd, offset: u64) -> Option<bool> {
    let (start, mut residence) = (offset - offset % PAGE, 0u8);
    // The kernel would read ahead of a read at the start of a file.
    let _ = rustix::fs::fadvise(fd, 0, None, Advice::Random);
    let probe = read_at(fd, start, 1);
    let _ = rustix::fs::fadvise(fd, 0, None, Advice::Normal);
    probe.ok()?.first()?;
    // SAFETY: the mapping is never read, and `mincore` writes one byte for its one page.
    unsafe {
        let page = memmap2::MmapOptions::new().offset(start).len(1).map_copy_read_only(fd);
        Some(page.is_ok_and(|page| {
            libc::mincore(page.as_ptr() as *mut _, 1, &mut residence) == 0 && residence & 1 == 1
        }))
    }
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

/// Gives more than `size` bytes if the file has grown, and `None` where the source does not take direct I/O.
/// After a success, `fd` is fit for no other read.
fn read_direct(fd: &OwnedFd, size: usize) -> Option<Bytes> {
    fcntl_setfl(fd, OFlags::DIRECT).ok()?;
    let len = (size + 1).next_multiple_of(ALIGNMENT);
    let mut buffer = Vec::<u8>::with_capacity(len + ALIGNMENT);
    let start = buffer.as_ptr().align_offset(ALIGNMENT);
    buffer.resize(start, 0);
    let read = rustix::io::pread(fd, &mut buffer.spare_capacity_mut()[..len], 0).map(|(read, _)| read.len());
    let Some(read) = read.ok().filter(|&read| read >= size) else {
        let _ = fcntl_setfl(fd, OFlags::empty());
        return None;
    };
    // SAFETY: the kernel has written the `read` bytes that follow the first `start`.
    unsafe { buffer.set_len(start + read) };
    Some(Bytes::from(buffer).slice(start..))
}
