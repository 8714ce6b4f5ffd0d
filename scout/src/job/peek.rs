//! Reads this process's memory while other threads may unmap it.
//!
//! The bytes go through a pipe, so a bad address gives an error. `process_vm_readv` would pin each page, which
//! copies those that are shared with the job's workers.

use crate::sys::{self, Fd, Result, address, numbers};

/// A pipe holds at least this much, even for a user who has many.
pub const MAX_BYTES: usize = 8192;
const WORD: usize = size_of::<usize>();

pub struct Peeker {
    outlet: Fd,
    inlet: Fd,
    words: Vec<usize>,
}

impl Peeker {
    pub fn new() -> Result<Peeker> {
        let (outlet, inlet) = Fd::pipe()?;
        Ok(Peeker { outlet, inlet, words: vec![0; MAX_BYTES / WORD] })
    }

    /// The words of `pieces`, each an address and a length, one after another. `None` if one cannot be read.
    pub fn read(&mut self, pieces: &[[usize; 2]]) -> Option<&[usize]> {
        let wanted: usize = pieces.iter().map(|[_, len]| len).sum();
        // SAFETY: a piece is laid out as `struct iovec`, and the kernel checks what it points to.
        unsafe { sys::call(numbers::WRITEV, &[self.inlet.raw().argument(), address(pieces), pieces.len()]) }
            .ok()?;
        let arguments = [self.outlet.raw().argument(), address(self.words.as_mut_ptr()), MAX_BYTES];
        // SAFETY: the buffer has the length that is given.
        let len = unsafe { sys::call(numbers::READ, &arguments) }.ok()?;
        (len == wanted).then(|| &self.words[..len / WORD])
    }
}
