//! How many bytes a read makes the source's server send: fewer where the source's page cache has some, and more where
//! the source reads ahead.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use linux_raw_sys::general::{__NR_cachestat, cachestat, cachestat_range};

use super::reads::{ONE_REQUEST, PAGE, ReadMode};

/// With the kernel's default window, a read makes the source read no further ahead than this.
const READ_AHEAD_REACH: u64 = 3 * ONE_REQUEST;

/// The state of the source's page cache just before a read.
pub struct Gauge<'a> {
    fd: &'a OwnedFd,
    pages_len: u64,
    cached_within: u64,
    beyond: Range<u64>,
    cached_beyond: u64,
}

impl Gauge<'_> {
    pub fn before<'a>(fd: &'a OwnedFd, range: Range<u64>, mode: ReadMode) -> Gauge<'a> {
        let next_page = range.end.next_multiple_of(PAGE);
        let pages_len = next_page - range.start / PAGE * PAGE;
        let reach = if mode == ReadMode::Natural { READ_AHEAD_REACH } else { 0 };
        let beyond = next_page..next_page.saturating_add(reach);
        let cached_within = if mode == ReadMode::Direct { 0 } else { cached_bytes(fd, range) };
        Gauge { fd, pages_len, cached_within, cached_beyond: cached_bytes(fd, beyond.clone()), beyond }
    }

    /// What was sent for a read that returned `len` bytes.
    pub fn sent(self, len: u64) -> u64 {
        let read_ahead = cached_bytes(self.fd, self.beyond).saturating_sub(self.cached_beyond);
        // Read-ahead shows that the file goes on, so the pages of the read itself were sent whole.
        let needed = if read_ahead > 0 { self.pages_len } else { len };
        needed.saturating_sub(self.cached_within) + read_ahead
    }
}

/// Pages that are on their way count too. Linux tells from 6.5 on, and only to a file's owner or to a user who may
/// write it. Otherwise this is zero, and a read counts as its own length.
fn cached_bytes(fd: &OwnedFd, range: Range<u64>) -> u64 {
    if range.is_empty() {
        return 0;
    }
    let asked = cachestat_range { off: range.start, len: range.end - range.start };
    let mut told =
        cachestat { nr_cache: 0, nr_dirty: 0, nr_writeback: 0, nr_evicted: 0, nr_recently_evicted: 0 };
    // SAFETY: the kernel reads `asked` and writes `told`, which have its layouts and outlive the call.
    unsafe { libc::syscall(__NR_cachestat.into(), fd.as_raw_fd(), &asked, &mut told, 0) };
    told.nr_cache * rustix::param::page_size() as u64
}
