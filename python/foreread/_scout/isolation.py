"""Cuts a fresh fork off from all that it still shares with the job: signals, descriptors and memory."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import mmap
import os
import resource
import signal
import stat

PR_SET_PDEATHSIG, PR_SET_NAME = 1, 15
PROT_NONE, MAP_FIXED = 0, 0x10
# Shared memory up to this size is copied, so that a counter or a lock in it still works. A write to any
# larger piece ends the scout.
MAX_COPIED_BYTES = 1 << 20
ORDINARY_MEMORY = (b"/dev/shm/", b"/dev/zero")

_libc = ctypes.CDLL(None, use_errno=True)


def prctl(option: int, *arguments: int) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0, 0, 0)[:4])))


def _check(result: int) -> None:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def isolate(job: int, kept_address: int) -> None:
    """Only the shared memory at `kept_address` stays shared."""
    # The job's garbage may have finalizers.
    gc.freeze()
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != job:
        os._exit(0)
    _libc.prctl(PR_SET_NAME, b"foreread-scout")
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    _replace_descriptors()
    _unshare_memory(kept_address)
    # A limit of one byte stops a core dump even where the host pipes it to a program.
    size = min(1, abs(resource.getrlimit(resource.RLIMIT_CORE)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (size, size))
    _reset_signals()


def _reset_signals() -> None:
    """A signal that the job survives, such as Slurm's warning, the scout ignores."""
    signal.set_wakeup_fd(-1)
    fatal = {signal.SIGALRM, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        is_default = number in fatal or signal.getsignal(number) == signal.SIG_DFL
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_DFL if is_default else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _replace_descriptors() -> None:
    """A file is opened anew, to read only and with an offset of its own. All else becomes /dev/null."""
    numbers = [int(name) for name in os.listdir("/proc/self/fd")]
    null = os.open(os.devnull, os.O_RDWR)
    for number in numbers:
        try:
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
        except OSError:
            continue  # It was the listing's own.
        if flags & os.O_PATH:
            continue
        replacement = null
        with contextlib.suppress(OSError):
            if flags & os.O_ACCMODE != os.O_WRONLY and stat.S_IFMT(os.fstat(number).st_mode) in (
                stat.S_IFREG,
                stat.S_IFDIR,
            ):
                replacement = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
                os.lseek(replacement, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(replacement, number)
        if replacement != null:
            os.close(replacement)


def _unshare_memory(kept_address: int) -> None:
    with open("/proc/self/maps", "rb") as table:
        rows = [line.split(None, 5) for line in table if b"s " in line]
    for span, rights, *_, name in rows:
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if not rights.endswith(b"s") or start == kept_address:
            continue
        place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if name.startswith((b"/dev/", b"anon_inode:")) and not name.startswith(ORDINARY_MEMORY):
            _check(_libc.mprotect(*place, PROT_NONE))
        elif b"w" in rights and end - start > MAX_COPIED_BYTES:
            _check(_libc.mprotect(*place, mmap.PROT_READ))
        elif b"w" in rights:
            content = ctypes.string_at(start, end - start)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
            _check(_libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)))
            ctypes.memmove(start, content, len(content))
