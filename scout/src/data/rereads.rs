//! Keeps the latest short reads of the mounts' files. Every call reads the top of an index again, and so does each
//! wave of one call, and each read of a mount would wait for its server.

use std::ptr;
use std::sync::Arc;

use super::files::{FileId, OpenFile};
use crate::recent::Recent;
use crate::spin::Spin;
use crate::sys::{Result, address};

const MAX_READ_BYTES: usize = 8 << 10;
const KEPT_READS: usize = 1024;

/// A file, an offset and a length.
type Read = (FileId, u64, usize);

static KEPT: Spin<Recent<Read, Arc<Vec<u8>>>> = Spin::new(Recent::new(KEPT_READS));

/// # Safety
/// The `len` bytes at `to` may be overwritten.
pub unsafe fn read_at(file: &OpenFile, to: usize, len: usize, offset: u64) -> Result<usize> {
    if !file.is_watched || !(1..=MAX_READ_BYTES).contains(&len) {
        // SAFETY: the caller vouches for it.
        return unsafe { file.fd.raw().read_at(to, len, offset) };
    }
    let bytes = short_read(file, len, offset)?;
    // SAFETY: the caller vouches for `len` bytes, and these are no more.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), ptr::with_exposed_provenance_mut(to), bytes.len()) };
    Ok(bytes.len())
}

fn short_read(file: &OpenFile, len: usize, offset: u64) -> Result<Arc<Vec<u8>>> {
    let read = (file.id, offset, len);
    if let Some(bytes) = KEPT.with(|kept| kept.get(&read).cloned()) {
        return Ok(bytes);
    }
    let mut bytes = vec![0; len];
    // SAFETY: the vector has `len` bytes.
    let got = unsafe { file.fd.raw().read_at(address(bytes.as_mut_ptr()), len, offset) }?;
    bytes.truncate(got);
    let bytes = Arc::new(bytes);
    KEPT.with(|kept| kept.insert(read, bytes.clone()));
    Ok(bytes)
}
