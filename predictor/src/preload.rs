//! A shuffle makes each look at a file's row a miss in the processor's cache. The plan knows which come next.

/// Starts to bring a row into the cache, and does not wait for it.
#[inline(always)]
pub fn preload<T>(table: &[T], index: usize) {
    #[cfg(target_arch = "x86_64")]
    if let Some(row) = table.get(index) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE, and the instruction changes nothing that a program can see.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(row).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (table, index);
}
