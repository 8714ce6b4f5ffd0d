//! The signal handlers: one for the system calls that the filter traps, and one for page faults.

use std::ffi::c_int;

use super::paths;
use crate::data::{descriptors, pager};
use crate::sys::numbers::*;
use crate::sys::{self, Errno, RawFd, Result};

pub const SIGSEGV: u32 = 11;
pub const SIGSYS: u32 = 31;
/// SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE and SIGALRM end the scout. SIGCONT, SIGTSTP, SIGTTIN and SIGTTOU
/// stop and start it with the job. It ignores the rest: the job may survive one, and if not, both die.
const KEEP_DEFAULT: [u32; 10] = [4, 5, 6, 7, 8, 14, 18, 20, 21, 22];
const CRASHED: u8 = 128 + SIGSEGV as u8;

/// Where `ucontext_t` keeps a system call's arguments and its result, in words.
const ARGUMENTS: [usize; 6] =
    if cfg!(target_arch = "x86_64") { [13, 14, 17, 7, 5, 6] } else { [23, 24, 25, 26, 27, 28] };
const RESULT: usize = if cfg!(target_arch = "x86_64") { 18 } else { 23 };

/// The start of `siginfo_t`, for both signals.
#[repr(C)]
struct Info {
    _head: [c_int; 4],
    address: usize,
    call_number: u32,
}

/// `struct sigaction`.
#[repr(C)]
struct Action {
    handler: usize,
    mask: [u64; 16],
    flags: c_int,
    restorer: usize,
}

unsafe extern "C" {
    fn sigaction(signal: c_int, action: &Action, before: *mut Action) -> c_int;
}

pub fn install() -> Result<()> {
    const SIG_DFL: usize = 0;
    const SIG_IGN: usize = 1;
    for signal in 1..=64 {
        // It fails for those that cannot be handled.
        let _ = set_handler(signal, if KEEP_DEFAULT.contains(&signal) { SIG_DFL } else { SIG_IGN });
    }
    set_handler(SIGSYS, on_call as *const () as usize)?;
    set_handler(SIGSEGV, on_fault as *const () as usize)
}

fn set_handler(signal: u32, handler: usize) -> Result<()> {
    const SA_SIGINFO: c_int = 4;
    // The judge of paths makes system calls too.
    const SA_NODEFER: c_int = 0x4000_0000;
    let action = Action { handler, mask: [0; 16], flags: SA_SIGINFO | SA_NODEFER, restorer: 0 };
    // SAFETY: each handler takes the three arguments that `SA_SIGINFO` gives.
    let failed = unsafe { sigaction(signal as c_int, &action, std::ptr::null_mut()) } != 0;
    if failed { Err(Errno::INVAL) } else { Ok(()) }
}

extern "C" fn on_fault(_signal: c_int, info: &Info, _context: *mut usize) {
    if pager::fault(info.address).is_err() {
        sys::exit(CRASHED);
    }
}

extern "C" fn on_call(_signal: c_int, info: &Info, context: &mut [usize; 32]) {
    // SAFETY: the interrupted code vouches for the arguments, as it would to the kernel.
    let result = unsafe { answer(info.call_number, ARGUMENTS.map(|word| context[word])) };
    context[RESULT] = result.unwrap_or_else(|error| -error.0 as usize);
}

/// # Safety
/// The call is sound to make with these arguments.
unsafe fn answer(number: u32, mut arguments: [usize; 6]) -> Result<usize> {
    let [first, second, third, fourth, fifth, sixth] = arguments;
    // SAFETY: each arm does to memory what the call itself would.
    unsafe {
        match number {
            READ => descriptors::read(RawFd(first as i32), &[[second, third]], None),
            PREAD64 => descriptors::read(RawFd(first as i32), &[[second, third]], Some(fourth as u64)),
            READV | PREADV | PREADV2 => {
                let buffers = std::slice::from_raw_parts(std::ptr::with_exposed_provenance(second), third);
                let offset = Some(fourth as u64).filter(|&offset| number != READV && offset != u64::MAX);
                descriptors::read(RawFd(first as i32), buffers, offset)
            }
            LSEEK => descriptors::seek_from_end(RawFd(first as i32), second as i64),
            MMAP => match descriptors::file_of(RawFd(fifth as i32)) {
                Some(file) => pager::map(file, sixth as u64, second, pager::fixed_address(first, fourth)),
                None => sys::call(number, &arguments),
            },
            MUNMAP => pager::unmap(first, second),
            FSTAT => {
                let real = descriptors::real(RawFd(first as i32))?;
                arguments[0] = real.as_ref().map_or(first, |real| real.fd.raw().argument());
                sys::call(number, &arguments)
            }
            _ => paths::answer(number, arguments),
        }
    }
}
