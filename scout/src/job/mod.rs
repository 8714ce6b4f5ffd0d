//! What runs in the training process: a fork that it does not notice.
//!
//! The fork is the bare system call, so no library's fork handler runs. The child sends no signal when it
//! ends, so `wait` does not see it. It does not get the job's [`bulk`] memory, so the job copies none of that.

pub mod bulk;
mod peek;

use crate::mappings::{self, Mapping};
use crate::sys::{self, Errno, Fd, O_RDONLY, Result, address, memory, numbers};
use bulk::Bulk;

/// Since this version, a fork leaves pages that a device has pinned with the parent.
const FORK_SAFE_KERNEL: (u32, u32) = (5, 13);
/// The job waits this long for the scout to close its files.
const RELEASE_SECONDS: u64 = 2;

pub struct Survey {
    bulk: Vec<Bulk>,
    /// What the job and a scout would share, and so may come to hold twice.
    pub inherited_bytes: u64,
    is_unsafe: bool,
}

impl Survey {
    pub fn take() -> Result<Survey> {
        let table = sys::read_file(c"/proc/self/smaps")?;
        let mappings = mappings::parse(&table);
        let release = sys::read_file(c"/proc/sys/kernel/osrelease").unwrap_or_default();
        let mut survey =
            Survey { bulk: Vec::new(), inherited_bytes: 0, is_unsafe: endangers_rdma(&mappings, &release) };
        let mut finder = bulk::Finder::new(&mappings)?;
        for mapping in mappings::joined(mappings).iter().filter(|mapping| !mapping.is_kept_from_forks) {
            let found = finder.find(mapping);
            let bulk_bytes: usize = found.iter().map(|bulk| bulk::resident_bytes(&bulk.span)).sum();
            survey.inherited_bytes += mapping.anonymous_bytes.saturating_sub(bulk_bytes as u64);
            survey.bulk.extend(found);
        }
        Ok(survey)
    }
}

/// On an older kernel, a network card may go on writing to the child's copy of a page.
fn endangers_rdma(mappings: &[Mapping], kernel_release: &[u8]) -> bool {
    let release = String::from_utf8_lossy(kernel_release);
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    version < FORK_SAFE_KERNEL && mappings.iter().any(|mapping| mapping.name.starts_with(b"/dev/infiniband/"))
}

/// What a new scout has to put in order.
pub struct Inheritance {
    pub job: u32,
    /// These are holes in the scout's address space.
    pub bulk: Vec<Bulk>,
    /// Reads the job's memory. A child may not open it, where `ptrace` is restricted.
    pub job_memory: Option<Fd>,
    /// The job waits until a byte is written here.
    pub release: Fd,
}

pub enum Side {
    Job {
        scout: i32,
    },
    /// Every signal is blocked.
    Scout(Inheritance),
}

pub fn fork(survey: Survey, room_bytes: u64) -> Result<Side> {
    if survey.is_unsafe {
        return Err(Errno::BUSY);
    }
    if survey.inherited_bytes > room_bytes {
        return Err(Errno::NOMEM);
    }
    let job = std::process::id();
    let job_memory = Fd::open(c"/proc/self/mem", O_RDONLY).ok();
    let (released, release) = Fd::pipe()?;
    let blocked_before = sys::block_signals(u64::MAX);
    for bulk in &survey.bulk {
        // It fails for what another thread has unmapped since the survey.
        let _ = memory::set_inherited(&bulk.span, false);
    }
    // SAFETY: with no flags the child is a copy, which returns here on its own stack.
    let forked = unsafe { sys::call(numbers::CLONE, &[0]) };
    if forked == Ok(0) {
        return Ok(Side::Scout(Inheritance { job, bulk: survey.bulk, job_memory, release }));
    }
    for bulk in &survey.bulk {
        let _ = memory::set_inherited(&bulk.span, true);
    }
    drop(release);
    if let Ok(scout) = forked {
        await_release(&released, scout);
    }
    sys::block_signals(blocked_before);
    Ok(Side::Job { scout: forked? as i32 })
}

/// Until then the scout has the job's descriptors, and with them its locks.
fn await_release(released: &Fd, scout: usize) {
    const POLLIN: i32 = 1;
    const SIGKILL: usize = 9;
    let mut watched = [released.raw().0, POLLIN];
    let mut timeout = [RELEASE_SECONDS, 0];
    // SAFETY: they are laid out as `struct pollfd` and `struct timespec`.
    let ready =
        unsafe { sys::call(numbers::PPOLL, &[address(&raw mut watched), 1, address(&raw mut timeout)]) };
    if ready != Ok(1) {
        // SAFETY: it takes no pointer.
        let _ = unsafe { sys::call(numbers::KILL, &[scout, SIGKILL]) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rdma_forbids_a_fork_on_old_kernels_only() {
        let with = mappings::parse(b"1000-2000 -w-s 00000000 00:05 9 /dev/infiniband/uverbs0\n");
        let without = mappings::parse(b"1000-2000 rw-s 00000000 00:05 9 /dev/nvidiactl\n");
        assert!(endangers_rdma(&with, b"4.18.0-553.el8_10.x86_64\n"));
        assert!(endangers_rdma(&with, b"5.4.0-1103-aws\n"));
        assert!(!endangers_rdma(&with, b"5.15.0-1051-aws\n"));
        assert!(!endangers_rdma(&with, b"6.1\n"));
        assert!(!endangers_rdma(&without, b"4.18.0\n"));
    }
}
