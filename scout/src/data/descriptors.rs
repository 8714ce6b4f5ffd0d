//! Virtual descriptors, which stand for a file without holding it open.
//!
//! Each is an empty file in memory, whose access time names the real one. So the kernel still keeps its offset,
//! duplicates it and closes it, and what is written to it goes nowhere.

use std::ffi::CString;
use std::sync::Arc;

use super::files::{self, FileId, OpenFile};
use super::{pager, rereads, touches};
use crate::sys::{self, Errno, Fd, RawFd, Result, SEEK_CUR, SEEK_END, SEEK_SET, address, numbers};

/// The nanoseconds of a virtual descriptor's access time. The seconds are the file's id, made negative.
const MARK: u64 = 0x05C0_7ED5;

pub fn open(file: FileId) -> Result<Fd> {
    const UTIME_OMIT: u64 = (1 << 30) - 2;
    let fd = Fd::memory_file()?;
    let times = [u64::from(file).wrapping_neg(), MARK, 0, UTIME_OMIT];
    // SAFETY: they are laid out as two of `struct timespec`.
    unsafe { sys::call(numbers::UTIMENSAT, &[fd.raw().argument(), 0, address(&raw const times), 0]) }?;
    Ok(fd)
}

/// For a file outside the mounts that is opened to be read and written, and may be mapped so.
pub fn open_copy_on_write(located: Fd) -> Result<Fd> {
    let path = CString::new(located.raw().path()?).map_err(|_| Errno::INVAL)?;
    if path.as_bytes().starts_with(b"/memfd:") {
        return Fd::open(&located.raw().link(), sys::O_RDONLY);
    }
    open(files::identify(&path, false))
}

pub fn file_of(fd: RawFd) -> Option<FileId> {
    let [seconds, nanoseconds] = fd.stat().ok()?.access_time();
    FileId::try_from(seconds.wrapping_neg()).ok().filter(|_| nanoseconds == MARK)
}

/// The file that `fd` stands for, or `None` if it is no virtual descriptor.
pub fn real(fd: RawFd) -> Result<Option<Arc<OpenFile>>> {
    file_of(fd).map(files::open).transpose()
}

pub fn seek_from_end(fd: RawFd, distance: i64) -> Result<usize> {
    let position = match real(fd)? {
        Some(file) => fd.seek(file.size.wrapping_add_signed(distance), SEEK_SET),
        None => fd.seek(distance as u64, SEEK_END),
    };
    position.map(|position| position as usize)
}

/// Fills `buffers`, each an address and a length, from `offset` or else from the descriptor's own.
///
/// # Safety
/// The buffers may be overwritten.
pub unsafe fn read(fd: RawFd, buffers: &[[usize; 2]], offset: Option<u64>) -> Result<usize> {
    for &[start, len] in buffers {
        pager::prepare_for_kernel(start..start.saturating_add(len))?;
    }
    let Some(id) = file_of(fd) else {
        // SAFETY: the caller vouches for the buffers.
        return unsafe { read_plainly(fd, buffers, offset) };
    };
    let file = files::open(id)?;
    let start = offset.map_or_else(|| fd.seek(0, SEEK_CUR), Ok)?;
    let wanted = buffers.iter().fold(0u64, |sum, &[_, len]| sum.saturating_add(len as u64));
    let range = start..start.saturating_add(wanted).min(file.size);
    if file.is_watched && !range.is_empty() && !touches::note(id, range) {
        return Err(Errno::IO);
    }
    // SAFETY: the caller vouches for the buffers.
    let len = unsafe {
        match *buffers {
            [[to, len]] => rereads::read_at(&file, to, len, start),
            _ => read_plainly(file.fd.raw(), buffers, Some(start)),
        }
    }?;
    if offset.is_none() {
        fd.seek(start + len as u64, SEEK_SET)?;
    }
    Ok(len)
}

/// # Safety
/// The buffers may be overwritten.
unsafe fn read_plainly(fd: RawFd, buffers: &[[usize; 2]], offset: Option<u64>) -> Result<usize> {
    let number = if offset.is_some() { numbers::PREADV } else { numbers::READV };
    // SAFETY: a buffer is laid out as `struct iovec`, and the caller vouches for it.
    unsafe {
        sys::call(number, &[fd.argument(), address(buffers), buffers.len(), offset.unwrap_or(0) as usize])
    }
}
