"""Stops calls of several shapes at their first open or cold read, and prints what each was seen to need.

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
from foreread._scout.dry_run import Caution, DryRun, Reach
from foreread._scout.progress import Progress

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


def through_a_mapping(start):
    record = bytes(records[start : start + 10])
    went_on.append(len(record))


def retrying_a_read(start):
    while True:
        try:
            return went_on.append(os.pread(descriptor, 10, start))
        except:  # noqa: E722
            start += 4096


native.LIBRARY, root = sys.argv[1:]
pathlib.Path(root, "records").write_bytes(bytes(1 << 20))
descriptor = os.open(f"{root}/records", os.O_RDONLY)
records = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
report = mmap.mmap(-1, 4096)
launch = native.Launch(os.fsencode(root), ctypes.addressof(ctypes.c_char.from_buffer(report)), 1 << 40)
native.fork(launch)
if launch.pid:
    os.waitpid(launch.pid, 0x40000000)
    print(report.readline().decode())
    sys.exit()

dry_run = DryRun([os.fsencode(root)], Progress.shared(), Caution())
seen = {}
for read in (plain, in_c, under_a_lock, in_a_generator, retrying):
    calls = [dry_run.run(lambda: read(f"{root}/{name}"), Reach.FIRST_FILE).opened for name in "abc"]  # noqa: B023
    seen[read.__name__] = [[path.decode() for _, path in opened] for opened in calls]
touched = []
for read in (through_a_mapping, retrying_a_read):
    calls = [dry_run.run(lambda: read(start), Reach.LAST_STOP) for start in (8192, 65536)]  # noqa: B023
    touched.append([[touch.start for touch in call.touches] for call in calls])
report.write(json.dumps([seen, touched, went_on]).encode() + b"\n")
os._exit(0)
