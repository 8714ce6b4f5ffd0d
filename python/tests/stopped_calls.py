"""Stops calls of several shapes at their first open, and prints what each was seen to open.

It needs no PyTorch, so any Python can run it: usage: python stopped_calls.py LIBRARY DIRECTORY
"""

import ctypes
import json
import mmap
import os
import pathlib
import sys
import threading

from foreread._scout import native
from foreread._scout.dry_run import DryRun

lock, libc, went_on = threading.Lock(), ctypes.CDLL(None), []


def plain(path):
    open(path)
    went_on.append(path)


def in_c(path):
    libc.fopen(os.fsencode(path), b"r")
    went_on.append(path)


def under_a_lock(path):
    assert lock.acquire(blocking=False)
    lock.release()
    with lock:
        pathlib.Path(path).resolve().read_bytes()


def in_a_generator(path):
    went_on.extend(open(each) for each in [path, path + "2"])


def retrying(path):
    while True:
        try:
            try:
                return plain(path)
            except:  # noqa: E722
                path += "x"
        except:  # noqa: E722
            continue


native.LIBRARY, root = sys.argv[1:]
report = mmap.mmap(-1, 4096)
launch = native.Launch(os.fsencode(root), ctypes.addressof(ctypes.c_char.from_buffer(report)), 1 << 40)
native.fork(launch)
if launch.pid:
    os.waitpid(launch.pid, 0x40000000)
    print(report.readline().decode())
    sys.exit()

dry_run = DryRun([os.fsencode(root)])
seen = {}
for read in (plain, in_c, under_a_lock, in_a_generator, retrying):
    calls = [dry_run.files_of(lambda: read(f"{root}/{name}")) for name in "abc"]  # noqa: B023
    seen[read.__name__] = [[path.decode() for _, path in opened] for opened in calls]
report.write(json.dumps([seen, went_on]).encode() + b"\n")
os._exit(0)
