//! System calls, made without the C library. They all leave from one instruction, which the filter knows, so
//! the library's own calls are never trapped.

mod fd;
pub mod memory;
pub mod numbers;

use std::arch::global_asm;

pub use fd::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

impl Errno {
    pub const PERM: Errno = Errno(1);
    pub const NOENT: Errno = Errno(2);
    pub const INTR: Errno = Errno(4);
    pub const IO: Errno = Errno(5);
    pub const NOMEM: Errno = Errno(12);
    pub const ACCES: Errno = Errno(13);
    pub const BUSY: Errno = Errno(16);
    pub const INVAL: Errno = Errno(22);
    pub const NOTTY: Errno = Errno(25);
    pub const ROFS: Errno = Errno(30);
    pub const NOSYS: Errno = Errno(38);
}

pub type Result<T> = std::result::Result<T, Errno>;

#[cfg(target_arch = "x86_64")]
global_asm!(
    ".globl foreread_syscall, foreread_syscall_return",
    ".hidden foreread_syscall, foreread_syscall_return",
    "foreread_syscall:",
    "mov rax, rdi",
    "mov rdi, [rsi]",
    "mov rdx, [rsi + 16]",
    "mov r10, [rsi + 24]",
    "mov r8, [rsi + 32]",
    "mov r9, [rsi + 40]",
    "mov rsi, [rsi + 8]",
    "syscall",
    "foreread_syscall_return:",
    "ret",
);

#[cfg(target_arch = "aarch64")]
global_asm!(
    ".globl foreread_syscall, foreread_syscall_return",
    ".hidden foreread_syscall, foreread_syscall_return",
    ".balign 4",
    "foreread_syscall:",
    "mov x8, x0",
    "ldp x4, x5, [x1, #32]",
    "ldp x2, x3, [x1, #16]",
    "ldp x0, x1, [x1]",
    "svc #0",
    "foreread_syscall_return:",
    "ret",
);

unsafe extern "C" {
    fn foreread_syscall(number: usize, arguments: &[usize; 6]) -> isize;
    fn foreread_syscall_return();
}

/// The instruction pointer that seccomp sees in a call made here.
pub fn own_call_address() -> u64 {
    foreread_syscall_return as *const () as u64
}

/// # Safety
/// The arguments suit the call, and what it does to memory is sound.
pub unsafe fn call(number: u32, given: &[usize]) -> Result<usize> {
    let mut arguments = [0; 6];
    arguments[..given.len()].copy_from_slice(given);
    // SAFETY: the caller vouches for it.
    match unsafe { foreread_syscall(number as usize, &arguments) } {
        error @ -4095..0 => Err(Errno(-error as i32)),
        value => Ok(value as usize),
    }
}

/// The argument for a pointer that the kernel reads or writes through.
pub fn address<T: ?Sized>(pointer: *const T) -> usize {
    pointer.cast::<u8>().expose_provenance()
}

pub fn exit(status: u8) -> ! {
    loop {
        // SAFETY: it takes no pointer.
        let _ = unsafe { call(numbers::EXIT_GROUP, &[status.into()]) };
    }
}

/// Sets which signals this thread blocks, and returns those that it blocked before.
pub fn block_signals(mask: u64) -> u64 {
    const SIG_SETMASK: usize = 2;
    let mut before = 0;
    let arguments = [SIG_SETMASK, address(&raw const mask), address(&raw mut before), size_of::<u64>()];
    // SAFETY: both masks have the size that is given.
    let _ = unsafe { call(numbers::RT_SIGPROCMASK, &arguments) };
    before
}
