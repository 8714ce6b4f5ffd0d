"""Runs a PyTorch job of each kind on a slow source, and keeps its trace beside what the live run measured.

usage, as root: FOREREAD=target/release/foreread $(python/environment) sim/tests/replay/record.py [KIND...]
slowfs must lie beside the binary.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TRACES = Path(__file__).resolve().parent / "traces"
FOREREAD = Path(os.environ["FOREREAD"]).resolve()
KINDS = ("scouted", "records", "inferred")
SAMPLES, SAMPLE_BYTES, BATCH, WORKERS, STEP, EPOCHS = 3200, 40_000, 16, 3, 0.025, 2


class Files:
    def __init__(self, root: Path) -> None:
        self.paths = sorted(root.glob("*.jpg"))

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> int:
        return len(self.paths[index].read_bytes())


class Records:
    def __init__(self, root: Path) -> None:
        self.descriptor = os.open(root / "train.bin", os.O_RDONLY)

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> int:
        return len(os.pread(self.descriptor, SAMPLE_BYTES, index * SAMPLE_BYTES))


def train(kind: str, root: Path) -> None:
    import torch
    from torch.utils.data import DataLoader

    dataset: Any = Records(root) if kind == "records" else Files(root)
    generator = torch.Generator().manual_seed(0)
    epochs = []
    for _ in range(EPOCHS):
        # Only a scout can know this order.
        secret = random.SystemRandom().sample(range(SAMPLES), SAMPLES)
        order: Any = {"shuffle": True, "generator": generator} if kind == "inferred" else {"sampler": secret}
        start = time.monotonic()
        for _ in DataLoader(dataset, BATCH, num_workers=WORKERS, **order):
            time.sleep(STEP)
        seconds = time.monotonic() - start
        streams = json.loads(subprocess.check_output([FOREREAD, "status", root, "--json"]))["streams"]
        stream = max(streams, key=lambda stream: stream["epoch"]["opens"])
        print(f"{kind}: {stream['sentence']}", flush=True)
        hit_rate = stream["epoch"]["hits"] / stream["epoch"]["opens"]
        epochs.append({"seconds": round(seconds, 2), "hit_rate": round(hit_rate, 4)})
    (TRACES / f"{kind}.json").write_text(json.dumps(epochs) + "\n")


def record(kind: str, work: Path) -> None:
    disk, nas, trace = work / "disk", work / "nas", work / "trace"
    disk.mkdir()
    nas.mkdir()
    if kind == "records":
        (disk / "train.bin").write_bytes(bytes(SAMPLES * SAMPLE_BYTES))
    else:
        for index in range(SAMPLES):
            (disk / f"{index:05}.jpg").write_bytes(bytes(SAMPLE_BYTES))
    slowfs = subprocess.Popen([FOREREAD.with_name("slowfs"), disk, nas, "--round-trip", "5ms"])
    try:
        # The mount keeps no file that has only just been written.
        time.sleep(2.5)
        assert nas.is_mount(), "slowfs did not mount"
        flags = ["--cache-dir", work / "cache", "--cache-size", "13MB", "--memory", "32MiB", "--trace", trace]
        flags += ["--no-scout"] if kind == "inferred" else []
        job = [sys.executable, __file__, "--train", kind, nas]
        subprocess.run([FOREREAD, "run", nas, *flags, "--", *job], check=True, timeout=120)
    finally:
        subprocess.run(["fusermount3", "-uz", nas])
        slowfs.kill()
    (TRACES / f"{kind}.trace").write_bytes(trace.read_bytes())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], Path(sys.argv[3]))
    else:
        for name in sys.argv[1:] or KINDS:
            with tempfile.TemporaryDirectory(prefix="replay-") as scratch:
                record(name, Path(scratch))
