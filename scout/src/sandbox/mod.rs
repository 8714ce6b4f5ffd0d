//! Cuts a fresh fork off from the job, and confines it to reading and computing.

mod filter;
mod inherited;
pub mod paths;
mod traps;

use crate::job::Inheritance;
use crate::sys::{self, Fd, O_WRONLY, Result, address, numbers};

/// The scout's exit status if the host does not let it confine itself. `epoch.py` knows it.
const CANNOT_CONFINE: u8 = 3;
/// What the dataset writes to a file stays in memory, up to this size.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// It does not return if it fails.
pub fn enter(inheritance: Inheritance, mounts: &[u8], shared_address: usize) {
    if isolate(inheritance, mounts, shared_address).is_err() {
        sys::exit(CANNOT_CONFINE);
    }
}

fn isolate(inheritance: Inheritance, mounts: &[u8], shared_address: usize) -> Result<()> {
    const PR_SET_PDEATHSIG: usize = 1;
    const PR_SET_NAME: usize = 15;
    const SIGKILL: usize = 9;
    const RLIMIT_FSIZE: usize = 1;
    const RLIMIT_CORE: usize = 4;

    // It comes first, since any allocation could land in one of the holes.
    inherited::fill_holes(&inheritance.bulk)?;
    // SAFETY: it takes no pointer.
    unsafe { sys::call(numbers::PRCTL, &[PR_SET_PDEATHSIG, SIGKILL]) }?;
    if std::os::unix::process::parent_id() != inheritance.job {
        sys::exit(0);
    }
    // SAFETY: the name ends with a zero byte.
    unsafe { sys::call(numbers::PRCTL, &[PR_SET_NAME, address(c"foreread-scout")]) }?;
    // A limit of one byte stops a core dump even where the host pipes it to a program.
    lower_limit(RLIMIT_CORE, 1);
    lower_limit(RLIMIT_FSIZE, MAX_FILE_BYTES);
    if let Ok(score) = Fd::open(c"/proc/self/oom_score_adj", O_WRONLY) {
        let _ = score.raw().write(b"1000");
    }
    inherited::give_up(inheritance, mounts, shared_address)?;
    traps::install()?;
    sys::block_signals(0);
    filter::install()
}

/// It fails only if the limit is lower already.
fn lower_limit(resource: usize, value: u64) {
    let limits = [value, value];
    // SAFETY: they are laid out as `struct rlimit`.
    let _ = unsafe { sys::call(numbers::PRLIMIT64, &[0, resource, address(&raw const limits), 0]) };
}
