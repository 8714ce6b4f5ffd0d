"""A real mount, datasets and a training loop for the tests. Spawned workers import them too."""

import os
import random
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy
import torch

FILES, FILE_BYTES = 600, 24_000
BINARY = os.environ["FOREREAD"]


@contextmanager
def mounted(source, point, cache, *flags):
    """Makes the mount point and mounts on it. It unmounts after a failure too."""
    point.mkdir()
    sidecar = subprocess.Popen([BINARY, "mount", source, point, "--cache-dir", cache, *flags])
    try:
        while subprocess.run([BINARY, "status", point], capture_output=True).returncode:
            assert sidecar.poll() is None, "foreread did not mount"
            time.sleep(0.02)
        yield
    finally:
        sidecar.terminate()
        try:
            sidecar.wait(20)
        finally:
            sidecar.kill()
            subprocess.run(["fusermount3", "-uz", point], capture_output=True)


@contextmanager
def run_python(site, script, *arguments, python_path=(), **options):
    """Under `foreread run`, with a second mount of the site's source. Yields the process and that mount."""
    work = site.source.parent
    (work / "second").mkdir(exist_ok=True)
    (work / "job.py").write_text(script)
    mount = [site.source, work / "second", "--cache-dir", work / "second cache"]
    command = [BINARY, "run", *mount, "--", sys.executable, work / "job.py", *arguments]
    path = os.pathsep.join(map(str, [*python_path, Path(__file__).parent]))
    environment = os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options) as run:
        try:
            yield run, work / "second"
        finally:
            run.terminate()


def make_files(root, count=FILES, pattern="images/{group}/{number}.jpg", content=None):
    """Returns their names, in an order that no listing gives."""
    names = [pattern.format(group=number % 5, number=number) for number in range(count)]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content or random.Random(name).randbytes(FILE_BYTES))
    return random.Random(count).sample(names, count)


def checksum(path):
    return zlib.crc32(Path(path).read_bytes())


class Files:
    def __init__(self, root, names, read=checksum):
        self.paths, self.read = [os.path.join(root, name) for name in names], read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


def draws():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def augmented(path):
    return draws(), checksum(path), draws()


def seed_all():
    torch.manual_seed(1)
    random.seed(1)
    numpy.random.seed(1)


def scouts():
    """The pids of the running scouts and shadows that this thread has forked."""
    found = []
    for child in Path("/proc/thread-self/children").read_text().split():
        try:
            name, state = Path(f"/proc/{child}/stat").read_text().split()[1:3]
        except OSError:
            continue
        if name == "(foreread-scout)" and state != "Z":
            found.append(int(child))
    return found


def is_scout():
    return Path("/proc/self/comm").read_text() == "foreread-scout\n"


def let_scouts_finish(seconds=10):
    """So that what a test sees does not depend on how busy the machine is."""
    time.sleep(0.1)
    deadline = time.monotonic() + seconds
    while scouts() and time.monotonic() < deadline:
        time.sleep(0.02)


def let_scouts_rest(seconds=10):
    """A scout of records lives as long as its epoch. It is far enough ahead once it keeps napping."""
    deadline, naps = time.monotonic() + seconds, 0
    while naps < 3 and time.monotonic() < deadline:
        time.sleep(0.003)
        try:
            is_resting = all("nanosleep" in Path(f"/proc/{scout}/wchan").read_text() for scout in scouts())
        except OSError:
            is_resting = False
        naps = naps + 1 if is_resting else 0


def train_on_records(batches):
    seen = []
    for batch in batches:
        let_scouts_rest()
        seen.append(batch)
    return seen


def train(loader, epochs=1, patience=10):
    seen = []
    for _ in range(epochs):
        for step, batch in enumerate(loader):
            if step == 0:
                let_scouts_finish(patience)
            time.sleep(0.01)
            seen.append(batch)
    return seen
