//! The library's own heap. `malloc` will not do: a trap can interrupt it, and after the fork its locks may be
//! held by threads that are gone.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

use crate::spin::Spin;
use crate::sys::memory::{self, PROT_READ, PROT_WRITE};

/// A block's size is a power of two. Those below this size are cut from slabs, and the rest are mapped.
const SLAB_BYTES: usize = 1 << 16;
const CLASSES: usize = SLAB_BYTES.ilog2() as usize;

/// For each size, the first free block, which holds the address of the next.
pub struct Allocator(Spin<[usize; CLASSES]>);

impl Allocator {
    pub const fn new() -> Allocator {
        Allocator(Spin::new([0; CLASSES]))
    }

    /// # Safety
    /// The block is unused, and has `size` bytes.
    unsafe fn free(&self, block: usize, size: usize) {
        self.0.with(|lists| {
            let first = &mut lists[size.ilog2() as usize];
            // SAFETY: the block is unused, and can hold a word.
            unsafe { ptr::with_exposed_provenance_mut::<usize>(block).write(*first) };
            *first = block;
        });
    }

    fn take(&self, size: usize) -> Option<usize> {
        self.0.with(|lists| {
            let first = &mut lists[size.ilog2() as usize];
            let block = Some(*first).filter(|&block| block != 0)?;
            // SAFETY: `free` wrote this word.
            *first = unsafe { ptr::with_exposed_provenance::<usize>(block).read() };
            Some(block)
        })
    }

    fn take_from_new_slab(&self, size: usize) -> Option<usize> {
        let slab = memory::map(SLAB_BYTES, PROT_READ | PROT_WRITE).ok()?;
        for block in (slab..slab + SLAB_BYTES).step_by(size).skip(1) {
            // SAFETY: the slab is new.
            unsafe { self.free(block, size) };
        }
        Some(slab)
    }
}

fn block_size(layout: Layout) -> usize {
    layout.size().max(layout.align()).max(size_of::<usize>()).next_power_of_two()
}

// SAFETY: a block is aligned to its size or to a page, and is handed out once until it is freed.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = block_size(layout);
        let block = if size < SLAB_BYTES {
            self.take(size).or_else(|| self.take_from_new_slab(size))
        } else {
            memory::map(size, PROT_READ | PROT_WRITE).ok()
        };
        ptr::with_exposed_provenance_mut(block.unwrap_or(0))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let block = block.expose_provenance();
        let size = block_size(layout);
        if size < SLAB_BYTES {
            // SAFETY: the caller gives it back.
            unsafe { self.free(block, size) };
        } else {
            // SAFETY: the caller gives it back.
            let _ = unsafe { memory::unmap(&(block..block + size)) };
        }
    }
}
