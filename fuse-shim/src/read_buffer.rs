//! The buffer into which fuser reads a thread's requests.
//!
//! fuser has no way to be given one. So the allocator knows it by its size, and gives it pages of its own, which
//! can then be replaced by a file's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use fuser::Request;
use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};

use crate::mount::MAX_WRITE;

/// Room for the longest request, in whole pages of any size.
pub(crate) const REQUEST_ROOM: usize = MAX_WRITE as usize + (64 << 10);
/// fuser's `BUFFER_SIZE`. The tests that kill a server without resending fail if it changes.
const LAYOUT: Layout = Layout::new::<[u8; (16 << 20) + 4096]>();

thread_local! {
    /// The last buffer that this thread allocated.
    static LAST: Cell<*mut u8> = const { Cell::new(null_mut()) };
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

fn map_buffer() -> *mut u8 {
    let (rights, kind) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    // SAFETY: the kernel chooses an address that is not in use.
    let start = unsafe { libc::mmap(null_mut(), LAYOUT.size(), rights, kind, -1, 0) };
    LAST.set(if start == MAP_FAILED { null_mut() } else { start.cast() });
    LAST.get()
}

// SAFETY: each block with `LAYOUT` is a zeroed mapping of its own, and every other is the system allocator's.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        if layout == LAYOUT { map_buffer() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        if layout == LAYOUT { map_buffer() } else { unsafe { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the layout tells where the block came from.
        unsafe {
            if layout == LAYOUT {
                libc::munmap(block.cast(), layout.size());
            } else {
                System.dealloc(block, layout);
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block and for the new size.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            if layout != LAYOUT && wanted != LAYOUT {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(wanted);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// This thread's buffer, while it holds a request.
pub(crate) struct ReadBuffer<'a> {
    start: *mut u8,
    /// As the kernel sent it.
    pub request: &'a [u8],
}

impl<'a> ReadBuffer<'a> {
    pub fn of(request: &'a Request) -> Option<ReadBuffer<'a>> {
        let start = Some(LAST.get()).filter(|&start| std::ptr::addr_eq(start, request))?;
        // SAFETY: fuser lends `request` from the buffer, and leaves that alone meanwhile. It begins with its length.
        let request = unsafe {
            let length = start.cast::<u32>().read() as usize;
            std::slice::from_raw_parts(start, length.min(LAYOUT.size()))
        };
        Some(ReadBuffer { start, request })
    }

    /// If the server is killed while the kernel faults in a page for a request, the caller gets EIO, and no later
    /// server hears of it. This needs Linux 5.14.
    pub fn populate(&self) {
        // SAFETY: the range lies in the buffer, and its bytes stay the same.
        unsafe { libc::madvise(self.start.cast(), REQUEST_ROOM, libc::MADV_POPULATE_WRITE) };
    }

    /// Makes the buffer begin with `length` bytes of `file`.
    ///
    /// # Safety
    /// The file must hold the request at `offset`, and nothing else may change those `length` bytes from now on.
    pub unsafe fn move_to(&self, file: &File, offset: u64, length: usize) -> io::Result<()> {
        let (rights, kind) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | libc::MAP_POPULATE);
        let (start, length) = (self.start.cast(), length.min(LAYOUT.size()));
        // SAFETY: the pages are the buffer's alone, and the bytes that are in use stay the same.
        match unsafe { libc::mmap(start, length, rights, kind, file.as_raw_fd(), offset as libc::off_t) } {
            MAP_FAILED => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_vector_can_grow_through_the_buffers_size() {
        let mut bytes = b"kept".to_vec();
        for capacity in [LAYOUT.size(), LAYOUT.size() + 1] {
            bytes.reserve_exact(capacity - bytes.len());
            assert_eq!(bytes, b"kept");
            assert_eq!(bytes.as_mut_ptr() == LAST.get(), capacity == LAYOUT.size());
        }
    }
}
