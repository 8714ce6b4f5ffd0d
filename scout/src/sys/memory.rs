//! The address space.

use std::ffi::c_ulong;
use std::ops::Range;

use super::{Result, address, call, numbers};

pub const PROT_NONE: usize = 0;
pub const PROT_READ: usize = 1;
pub const PROT_WRITE: usize = 2;
pub const MAP_FIXED: usize = 0x10;
pub const MAP_ANONYMOUS: usize = 0x20;
const MAP_PRIVATE: usize = 2;
const MAP_NORESERVE: usize = 0x4000;
const BLANK: usize = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

pub type Span = Range<usize>;

unsafe extern "C" {
    safe fn getauxval(kind: c_ulong) -> c_ulong;
}

pub fn page_size() -> usize {
    const AT_PAGESZ: c_ulong = 6;
    getauxval(AT_PAGESZ) as usize
}

/// The whole pages within `span`.
pub fn inner_pages(span: Span) -> Span {
    let page = page_size();
    span.start.next_multiple_of(page)..span.end / page * page
}

/// Maps zeros wherever there is room.
pub fn map(len: usize, protection: usize) -> Result<usize> {
    // SAFETY: the kernel chooses an unused place.
    unsafe { call(numbers::MMAP, &[0, len, protection, BLANK, usize::MAX, 0]) }
}

/// Maps zeros in place of what `span` held.
///
/// # Safety
/// No Rust value lives there.
pub unsafe fn replace(span: &Span, protection: usize) -> Result<()> {
    // SAFETY: the caller vouches for it.
    unsafe { call(numbers::MMAP, &[span.start, span.len(), protection, BLANK | MAP_FIXED, usize::MAX, 0]) }
        .map(drop)
}

/// # Safety
/// No Rust value lives there.
pub unsafe fn protect(span: &Span, protection: usize) -> Result<()> {
    // SAFETY: the caller vouches for it.
    unsafe { call(numbers::MPROTECT, &[span.start, span.len(), protection]) }.map(drop)
}

/// # Safety
/// No Rust value lives there.
pub unsafe fn unmap(span: &Span) -> Result<()> {
    // SAFETY: the caller vouches for it.
    unsafe { call(numbers::MUNMAP, &[span.start, span.len()]) }.map(drop)
}

/// Sets each of `states` to 1 if its page is in memory, or else to 0. The first page is at `start`.
pub fn residency(start: usize, states: &mut [u8]) -> Result<()> {
    // SAFETY: it stores one byte for each page.
    unsafe { call(numbers::MINCORE, &[start, states.len() * page_size(), address(states.as_mut_ptr())]) }?;
    states.iter_mut().for_each(|state| *state &= 1);
    Ok(())
}

/// Says whether a fork's child gets `span`.
pub fn set_inherited(span: &Span, is_inherited: bool) -> Result<()> {
    const MADV_DONTFORK: usize = 10;
    const MADV_DOFORK: usize = 11;
    let advice = if is_inherited { MADV_DOFORK } else { MADV_DONTFORK };
    // SAFETY: this advice changes nothing in the process that gives it.
    unsafe { call(numbers::MADVISE, &[span.start, span.len(), advice]) }.map(drop)
}
