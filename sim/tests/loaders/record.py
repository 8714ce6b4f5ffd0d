"""Runs jobs through foreread over slowfs, and keeps each one's trace. `record` starts it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from jobs import JOBS

HERE = Path(__file__).resolve().parent
FOREREAD = Path(os.environ["FOREREAD"])
TIME_LIMIT = 900
OFFLINE = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


@contextmanager
def mounted(mountpoint, command):
    mountpoint.mkdir()
    server = subprocess.Popen(command, stdin=subprocess.PIPE)
    try:
        deadline = time.monotonic() + 30
        while not mountpoint.is_mount():
            assert server.poll() is None and time.monotonic() < deadline, f"{command} did not mount"
            time.sleep(0.05)
        yield
    finally:
        subprocess.run(["fusermount3", "-uz", mountpoint])
        try:
            server.wait(30)
        finally:
            server.kill()


def record(name, work):
    _, layout, hide_pids = JOBS[name]
    disk, nas, mount, trace = work / "disk", work / "nas", work / "data", work / "trace"
    disk.mkdir()
    layout(disk)
    tenth = sum(path.stat().st_size for path in disk.rglob("*")) // 10
    budgets = ["--cache-dir", work / "cache", "--cache-size", f"{tenth}B", "--memory", "4MiB"]
    namespace = ["unshare", "--pid", "--fork", "--kill-child"] if hide_pids else []
    with (
        mounted(nas, [FOREREAD.with_name("slowfs"), disk, nas, "--round-trip", "2ms"]),
        mounted(mount, [*namespace, FOREREAD, "mount", nas, mount, *budgets, "--trace", trace]),
    ):
        places = {"HF_HOME": work, "YOLO_CONFIG_DIR": work, "PYTHONPATH": HERE}
        job = ["timeout", str(TIME_LIMIT), sys.executable, "-m", "jobs", name, mount]
        subprocess.run(job, cwd=work, env=os.environ | OFFLINE | places, check=True)
        status = json.loads(subprocess.check_output([FOREREAD, "status", mount, "--json"]))
    (HERE / "traces" / f"{name}.trace").write_bytes(trace.read_bytes())
    for stream in status["streams"]:
        print(f"{name}: {stream['sentence']}", flush=True)


if __name__ == "__main__":
    names = sys.argv[1:] or list(JOBS)
    if unknown := [name for name in names if name not in JOBS]:
        sys.exit(f"no job {unknown[0]!r}; choose from: {' '.join(JOBS)}")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="loaders-") as work:
            record(name, Path(work))
