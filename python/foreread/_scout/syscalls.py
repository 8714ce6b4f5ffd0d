"""Confines the scout with seccomp, and shows it each system call that names a path.

Only calls that read or compute are allowed. An open or a stat raises SIGSYS, whose handler decides the
answer. So a reader in C is seen just as one in Python is, and no library needs a patch.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import stat
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .channel import REQUEST
from .isolation import prctl


class Machine(NamedTuple):
    column: int
    """In the tables of call numbers."""
    audit_arch: int
    arguments: tuple[int, ...]
    """Where `ucontext_t` keeps each, in words."""
    result: int


MACHINES = {
    "x86_64": Machine(0, 0xC000003E, (13, 14, 17, 7, 5), 18),
    "aarch64": Machine(1, 0xC00000B7, (23, 24, 25, 26, 27), 23),
}

# fmt: off
ALLOWED = {
    "read": (0, 63), "write": (1, 64), "close": (3, 57), "fstat": (5, 80), "lseek": (8, 62),
    "pread64": (17, 67), "readv": (19, 65), "writev": (20, 66), "preadv": (295, 69), "preadv2": (327, 286),
    "getdents64": (217, 61), "getcwd": (79, 17), "chdir": (80, 49), "fadvise64": (221, 223),
    "statfs": (137, 43), "fstatfs": (138, 44), "dup": (32, 23), "dup2": (33, None), "dup3": (292, 24),
    "pipe2": (293, 59), "eventfd2": (290, 19), "memfd_create": (319, 279),
    "mmap": (9, 222), "mprotect": (10, 226), "munmap": (11, 215), "brk": (12, 214), "mremap": (25, 216),
    "madvise": (28, 233), "membarrier": (324, 283),
    "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132), "restart_syscall": (219, 128), "alarm": (37, None), "setitimer": (38, 103),
    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123), "getcpu": (309, 168), "exit": (60, 93), "exit_group": (231, 94),
    "poll": (7, None), "ppoll": (271, 73), "select": (23, None), "pselect6": (270, 72),
    "nanosleep": (35, 101), "clock_nanosleep": (230, 115), "clock_gettime": (228, 113),
    "clock_getres": (229, 114), "gettimeofday": (96, 169), "times": (100, 153), "getrusage": (98, 165),
    "getpid": (39, 172), "getppid": (110, 173), "gettid": (186, 178), "getuid": (102, 174),
    "geteuid": (107, 175), "getgid": (104, 176), "getegid": (108, 177), "uname": (63, 160),
    "sysinfo": (99, 179), "getrandom": (318, 278),
}
OPENS = {"open": (2, None), "openat": (257, 56)}
PROBES = {
    "stat": (4, None), "lstat": (6, None), "access": (21, None), "readlink": (89, None),
    "newfstatat": (262, 79), "statx": (332, 291), "faccessat": (269, 48), "faccessat2": (439, 439),
    "readlinkat": (267, 78),
}
SPECIAL = {
    "ioctl": (16, 29), "fcntl": (72, 25), "flock": (73, 32), "clone": (56, 220), "clone3": (435, 435),
    "openat2": (437, 437), "prlimit64": (302, 261), "seccomp": (317, 277),
}
# fmt: on
# The others take a directory first, and then the path.
PATH_COMES_FIRST = ("open", "stat", "lstat", "access", "readlink")

AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100
CLONE_THREAD = 0x10000
F_SETFL, F_DUPFD_CLOEXEC = 4, 1030
FIOCLEX = 0x5451
PR_SET_NO_NEW_PRIVS = 38
SA_SIGINFO, SA_NODEFER = 4, 0x40000000
SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC = 1, 1
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
HARMLESS_DEVICES = (b"/dev/null", b"/dev/zero", b"/dev/random", b"/dev/urandom", b"/dev/shm/")
# As a sixth argument, which none of the trapped calls has, it marks the handler's own.
PASS = 0x5C0F_7ED5

# Classic BPF, over `struct seccomp_data`.
LOAD, IF_EQUAL, IF_ABOVE, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
ALLOW, TRAP, FAIL = 0x7FFF0000, 0x00030000, 0x00050000
Instruction = tuple[int, int, int, int]

_libc = ctypes.CDLL(None, use_errno=True)
_syscall = _libc.syscall
_syscall.restype, _syscall.argtypes = ctypes.c_long, [ctypes.c_long] * 7
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_long))


class Call:
    """A system call that names a path, and has not been made."""

    def __init__(self, name: str, number: int, arguments: list[int]) -> None:
        self._name, self._number, self._arguments = name, number, arguments
        self._at = 0 if name in PATH_COMES_FIRST else 1
        address = arguments[self._at]
        self.given = ctypes.string_at(address) if address else b""
        self.is_open = name in OPENS
        self.opens_directory = self.is_open and bool(arguments[self._at + 1] & (os.O_DIRECTORY | os.O_PATH))

    def path(self) -> bytes:
        if self.given.startswith(b"/"):
            return self.given
        directory = ctypes.c_int(self._arguments[0]).value if self._at else AT_FDCWD
        start = os.getcwdb() if directory == AT_FDCWD else os.readlink(b"/proc/self/fd/%d" % directory)
        return start + b"/" + self.given

    def follows_links(self) -> bool:
        flags = {"newfstatat": 3, "statx": 2}.get(self._name)
        if flags:
            return not self._arguments[flags] & AT_SYMLINK_NOFOLLOW
        return self._name not in ("lstat", "readlink", "readlinkat")

    def make(self, instead: bytes | None = None) -> int:
        """Returns what the kernel would: an error is negative."""
        arguments = self._arguments.copy()
        if instead:
            path = ctypes.create_string_buffer(instead)
            arguments[self._at] = ctypes.addressof(path)
        elif self.is_open and (_is_device(self.given) or self._opens_pipe()):
            return -errno.EACCES
        result: int = _syscall(self._number, *arguments, PASS)
        return -ctypes.get_errno() if result < 0 else result

    def _opens_pipe(self) -> bool:
        """What the scout read from a named pipe would be lost to the job."""
        arguments = self._arguments.copy()
        arguments[self._at + 1] = os.O_PATH
        located: int = _syscall(self._number, *arguments, PASS)
        if located < 0:
            return False
        try:
            return stat.S_ISFIFO(os.fstat(located).st_mode)
        finally:
            os.close(located)


def _is_device(path: bytes) -> bool:
    return path.startswith(b"/dev/") and not path.startswith(HARMLESS_DEVICES)


def confine(answer: Callable[[Call], int]) -> None:
    """From now on `answer` gives each call's result. Raises `OSError` if the host does not allow that."""
    machine = MACHINES.get(os.uname().machine)
    if not machine or sys.maxsize < 1 << 32:
        raise OSError(errno.ENOSYS, "no table of system calls for this machine")
    numbers = _numbers(machine, {**ALLOWED, **OPENS, **PROBES, **SPECIAL})
    names = {number: name for name, number in numbers.items()}

    def handle(_signal: int, info: Any, context: Any) -> None:
        number, arguments = info[6], [context[word] for word in machine.arguments]
        context[machine.result] = -errno.EIO
        context[machine.result] = answer(Call(names[number], number, arguments))

    handler = _Handler(handle)
    # It must outlive every reference to it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))
    address = ctypes.cast(handler, ctypes.c_void_p).value
    action = struct.pack("P128xi4xP", address, SA_SIGINFO | SA_NODEFER, 0)
    instructions = _filter(machine, numbers)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    mode = SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, ctypes.addressof(program)
    if _libc.sigaction(signal.SIGSYS, action, None) or _syscall(numbers["seccomp"], *mode, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "seccomp was refused")


def memory_file() -> int:
    """Some builds of Python, such as conda's, lack `os.memfd_create`."""
    name = ctypes.create_string_buffer(b"stand-in")
    number = _numbers(MACHINES[os.uname().machine], ALLOWED)["memfd_create"]
    return int(_syscall(number, ctypes.addressof(name), 0, 0, 0, 0, 0))


def _numbers(machine: Machine, table: dict[str, Any]) -> dict[str, int]:
    return {name: row[machine.column] for name, row in table.items() if row[machine.column] is not None}


def _filter(machine: Machine, numbers: dict[str, int]) -> list[Instruction]:
    def end(verdict: int) -> list[Instruction]:
        return [(RETURN, 0, 0, verdict)]

    def when(argument: int, test: int, value: int, verdict: int) -> list[Instruction]:
        return [(LOAD, 0, 0, 16 + 8 * argument), (test, 0, 1, value), *end(verdict)]

    refuse = end(FAIL | errno.EPERM)
    trap = when(5, IF_EQUAL, PASS, ALLOW) + end(TRAP)
    rules = {
        **dict.fromkeys(ALLOWED, end(ALLOW)),
        **dict.fromkeys(PROBES, trap),
        "open": when(1, IF_ANY_BIT, WRITING, FAIL | errno.EROFS) + trap,
        "openat": when(2, IF_ANY_BIT, WRITING, FAIL | errno.EROFS) + trap,
        "ioctl": when(1, IF_EQUAL, REQUEST, ALLOW)
        + when(1, IF_EQUAL, FIOCLEX, ALLOW)
        + end(FAIL | errno.ENOTTY),
        # A lock could hold up the job, so it is granted and not taken.
        "fcntl": when(1, IF_EQUAL, F_DUPFD_CLOEXEC, ALLOW) + when(1, IF_ABOVE, F_SETFL, FAIL) + end(ALLOW),
        "flock": end(FAIL),
        "clone": when(0, IF_ANY_BIT, CLONE_THREAD, ALLOW) + refuse,
        "prlimit64": when(0, IF_EQUAL, 0, ALLOW) + refuse,
        # Libraries fall back on the older calls, whose arguments a filter can see.
        "clone3": end(FAIL | errno.ENOSYS),
        "openat2": end(FAIL | errno.ENOSYS),
    }
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, machine.audit_arch), *refuse, (LOAD, 0, 0, 0)]
    for name, rule in rules.items():
        if name in numbers:
            program += [(IF_EQUAL, 0, len(rule), numbers[name]), *rule]
    return program + refuse
