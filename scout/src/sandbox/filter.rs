//! The seccomp filter. It allows reading and computing, traps what may reach a file, and refuses the rest.

use crate::sys::memory::MAP_ANONYMOUS;
use crate::sys::numbers::*;
use crate::sys::{self, Errno, O_CREAT, O_RDWR, O_TRUNC, O_WRONLY, Result, SEEK_END, address};

/// Every descriptor that these can write to is the scout's own, or `/dev/null`.
#[rustfmt::skip]
const ALLOWED: &[u32] = &[
    RT_SIGRETURN, MPROTECT, FUTEX, CLOSE, BRK, MADVISE, MREMAP, MEMBARRIER,
    WRITE, WRITEV, PWRITE64, FTRUNCATE, FALLOCATE, GETDENTS64, GETCWD, CHDIR, FADVISE64, STATFS, FSTATFS,
    DUP, DUP2, DUP3, PIPE2, EVENTFD2, MEMFD_CREATE, SOCKETPAIR, GETSOCKNAME, RECVFROM,
    POLL, PPOLL, SELECT, PSELECT6, EPOLL_CREATE1, EPOLL_CTL, EPOLL_WAIT, EPOLL_PWAIT,
    SIGALTSTACK, RESTART_SYSCALL, ALARM, SETITIMER, SET_ROBUST_LIST, RSEQ, EXIT, EXIT_GROUP,
    SCHED_YIELD, SCHED_GETAFFINITY, GETCPU, NANOSLEEP, CLOCK_NANOSLEEP, CLOCK_GETTIME, CLOCK_GETRES,
    GETTIMEOFDAY, TIMES, GETRUSAGE, GETPID, GETPPID, GETTID, GETUID, GETEUID, GETGID, GETEGID, UNAME, SYSINFO,
    GETRANDOM,
];

#[rustfmt::skip]
const TRAPPED: &[u32] = &[
    READ, PREAD64, READV, PREADV, PREADV2, FSTAT, MUNMAP,
    STAT, LSTAT, NEWFSTATAT, STATX, ACCESS, FACCESSAT, FACCESSAT2, READLINK, READLINKAT,
];

/// These succeed and do nothing, so that the code after them still runs. A lock could hold up the job, and a
/// thread that blocked its signals would die at its first trap.
#[rustfmt::skip]
const FEIGNED: &[u32] = &[
    FLOCK, RT_SIGPROCMASK, FSYNC, FDATASYNC, MSYNC, MKDIR, MKDIRAT, RMDIR, UNLINK, UNLINKAT,
    RENAME, RENAMEAT, RENAMEAT2, CHMOD, FCHMOD, FCHMODAT,
];

/// `_IOW('F', 0x72, char[16000])`.
const HINT_REQUEST: u32 = 1 << 30 | 16_000 << 16 | (b'F' as u32) << 8 | 0x72;
const FIOCLEX: u32 = 0x5451;
const FIONBIO: u32 = 0x5421;
const F_SETFL: u32 = 4;
const F_DUPFD_CLOEXEC: u32 = 1030;
const CLONE_THREAD: u32 = 0x10000;
const WRITING: u32 = (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC) as u32;
const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xC000_003E } else { 0xC000_00B7 };

// Classic BPF.
const LOAD: u16 = 0x20;
const IF_EQUAL: u16 = 0x15;
const IF_ABOVE: u16 = 0x25;
const IF_ANY_BIT: u16 = 0x45;
const RETURN: u16 = 0x06;

// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const INSTRUCTION_POINTER: u32 = 8;

const fn argument(index: u32) -> u32 {
    16 + 8 * index
}

const ALLOW: u32 = 0x7FFF_0000;
const TRAP: u32 = 0x0003_0000;
const FEIGN: u32 = fail(Errno(0));
const REFUSE: u32 = fail(Errno::PERM);

const fn fail(error: Errno) -> u32 {
    0x0005_0000 | error.0 as u32
}

/// `struct sock_filter`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Instruction {
    code: u16,
    skip_if_true: u8,
    skip_if_false: u8,
    operand: u32,
}

type Code = Vec<Instruction>;

fn statement(code: u16, operand: u32) -> Instruction {
    Instruction { code, skip_if_true: 0, skip_if_false: 0, operand }
}

fn end(verdict: u32) -> Code {
    vec![statement(RETURN, verdict)]
}

/// Tests the word that was loaded last. `then` must end in a verdict.
fn branch(test: u16, operand: u32, then: Code, otherwise: Code) -> Code {
    let jump = Instruction { code: test, skip_if_true: 0, skip_if_false: then.len() as u8, operand };
    [vec![jump], then, otherwise].concat()
}

fn when(word: u32, test: u16, operand: u32, then: Code, otherwise: Code) -> Code {
    [vec![statement(LOAD, word)], branch(test, operand, then, otherwise)].concat()
}

/// Tells this library's calls from the dataset's.
fn by_caller(own: Code, other: u32) -> Code {
    let address = sys::own_call_address();
    let high_half = when(INSTRUCTION_POINTER + 4, IF_EQUAL, (address >> 32) as u32, own, end(other));
    when(INSTRUCTION_POINTER, IF_EQUAL, address as u32, high_half, end(other))
}

fn trap() -> Code {
    by_caller(end(ALLOW), TRAP)
}

fn allow_if_one_of(word: u32, values: &[u32], otherwise: Code) -> Code {
    values.iter().fold(otherwise, |rest, &value| when(word, IF_EQUAL, value, end(ALLOW), rest))
}

fn rules() -> Vec<(u32, Code)> {
    // Not even this library may open a file to write it.
    let open = |flags| by_caller(when(flags, IF_ANY_BIT, WRITING, end(fail(Errno::ROFS)), end(ALLOW)), TRAP);
    let is_null =
        |word, then| when(word, IF_EQUAL, 0, when(word + 4, IF_EQUAL, 0, then, end(REFUSE)), end(REFUSE));
    let keep_handler = |signal, rest| when(argument(0), IF_EQUAL, signal, end(FEIGN), rest);
    let locks_are_feigned = when(argument(1), IF_ABOVE, F_SETFL, end(FEIGN), end(ALLOW));
    let mut rules = vec![
        (MMAP, when(argument(3), IF_ANY_BIT, MAP_ANONYMOUS as u32, end(ALLOW), trap())),
        (LSEEK, when(argument(2), IF_EQUAL, SEEK_END as u32, trap(), end(ALLOW))),
        (OPEN, open(argument(1))),
        (OPENAT, open(argument(2))),
        (IOCTL, allow_if_one_of(argument(1), &[HINT_REQUEST, FIOCLEX, FIONBIO], end(fail(Errno::NOTTY)))),
        (FCNTL, allow_if_one_of(argument(1), &[F_DUPFD_CLOEXEC], locks_are_feigned)),
        (CLONE, when(argument(0), IF_ANY_BIT, CLONE_THREAD, end(ALLOW), end(REFUSE))),
        (PRLIMIT64, allow_if_one_of(argument(0), &[0], end(REFUSE))),
        // With no address it reaches only the other end of a pair, which is how an event loop wakes itself.
        (SENDTO, is_null(argument(4), end(ALLOW))),
        (RT_SIGACTION, keep_handler(super::traps::SIGSYS, keep_handler(super::traps::SIGSEGV, end(ALLOW)))),
        (UTIMENSAT, by_caller(end(ALLOW), FEIGN)),
        // Libraries fall back on the older calls, whose arguments a filter can see.
        (CLONE3, end(fail(Errno::NOSYS))),
        (OPENAT2, end(fail(Errno::NOSYS))),
    ];
    rules.extend(TRAPPED.iter().map(|&number| (number, trap())));
    rules.extend(ALLOWED.iter().map(|&number| (number, end(ALLOW))));
    rules.extend(FEIGNED.iter().map(|&number| (number, end(FEIGN))));
    rules
}

pub fn install() -> Result<()> {
    const PR_SET_NO_NEW_PRIVS: usize = 38;
    const SECCOMP_SET_MODE_FILTER: usize = 1;
    let is_native = Instruction { code: IF_EQUAL, skip_if_true: 1, skip_if_false: 0, operand: AUDIT_ARCH };
    let mut code = vec![statement(LOAD, ARCH), is_native, statement(RETURN, REFUSE), statement(LOAD, NUMBER)];
    for (number, rule) in rules().into_iter().filter(|&(number, _)| number != ABSENT) {
        code.extend(branch(IF_EQUAL, number, rule, vec![]));
    }
    code.extend(end(REFUSE));
    let program = [code.len(), address(code.as_ptr())];
    // SAFETY: it takes no pointer.
    unsafe { sys::call(PRCTL, &[PR_SET_NO_NEW_PRIVS, 1]) }?;
    // SAFETY: `program` is laid out as `struct sock_fprog`.
    unsafe { sys::call(SECCOMP, &[SECCOMP_SET_MODE_FILTER, 0, address(&raw const program)]) }.map(drop)
}
