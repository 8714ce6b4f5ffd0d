"""The scout changes nothing that a job computes or leaves behind, however it fares itself."""

import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
import torch
from conftest import Site
from support import (
    FILE_BYTES,
    FILES,
    Files,
    augmented,
    checksum,
    draws,
    is_scout,
    make_files,
    run_python,
    scouts,
    seed_all,
    train,
)
from torch.utils import data

from foreread._scout import channel, forks, native

BINARY = os.environ["FOREREAD"]


class Lazy:
    """Draws from the global generators as it goes, so the job's other draws change its order."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (random.randrange(self.count) for _ in range(self.count))


SAMPLERS = {
    "random": lambda count, generator: data.RandomSampler(range(count)),
    "shared generator": lambda count, generator: data.RandomSampler(range(count), True, count, generator),
    "weighted": lambda count, generator: data.WeightedRandomSampler(range(1, count + 1), count),
    "lazy": lambda count, generator: Lazy(count),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_training_is_bit_for_bit_the_same(sampler, workers, site, run_job):
    names = make_files(site.source, 100)

    def job():
        seed_all()
        generator = torch.Generator().manual_seed(1)
        dataset, order = Files(site.mount, names, augmented), SAMPLERS[sampler](100, generator)
        loader = data.DataLoader(dataset, 10, sampler=order, num_workers=workers, collate_fn=list)
        seen = []
        for steps in (None, 2, None):
            for batch in itertools.islice(loader, steps):
                seen += [batch, draws(), torch.rand((), generator=generator).item()]
                time.sleep(0.01)
        return seen, random.getstate(), torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()

    assert run_job(job) == run_job(job, scout=False)


def test_nothing_is_written_sent_or_shared(site, run_job, tmp_path, capfd):
    names = make_files(site.source)
    scratch, libc = tmp_path / "scratch", ctypes.CDLL(None)
    scratch.mkdir()
    (scratch / "rows").write_bytes(bytes(range(200)) * 3)
    (scratch / "kept").write_text("kept")
    listener = socket.create_server(("127.0.0.1", 0))
    near, far = socket.socketpair()

    def job():
        log, rows = open(scratch / "log", "wb", 0), open(scratch / "rows", "rb", 0)
        calls, mapped = multiprocessing.Value("i"), numpy.memmap(scratch / "mapped", mode="w+", shape=1)
        attempts = [
            lambda: print("from the scout", flush=True),
            lambda: os.write(2, b"from the scout"),
            lambda: log.write(b"x"),
            lambda: (scratch / "new").touch(),
            lambda: (site.mount / "new").mkdir(),
            lambda: (scratch / "kept").unlink(),
            lambda: os.truncate(scratch / "kept", 0),
            lambda: libc.fopen(bytes(scratch / "from C"), b"w"),
            lambda: libc.system(b"touch " + bytes(scratch / "from a shell")),
            lambda: near.send(b"x"),
            lambda: socket.create_connection(listener.getsockname()),
            lambda: os.kill(os.getppid(), signal.SIGKILL),
        ]

        def read(path):
            for attempt in attempts if is_scout() else []:
                with contextlib.suppress(OSError):
                    attempt()
            if is_scout():
                # A GPU is reached through a device. Failing here would show in the status.
                with pytest.raises(PermissionError):
                    open("/dev/full", "rb")
                mapped[0] = 1
            calls.value += 1
            return rows.read(1), checksum(path)

        batches = train(data.DataLoader(Files(site.mount, names, read), 10, shuffle=True, collate_fn=list))
        return calls.value, int(mapped[0]), b"".join(row for batch in batches for row, _ in batch)

    with listener, near, far:
        assert run_job(job) == (FILES, 0, bytes(range(200)) * 3)
        for end in (listener, far):
            end.setblocking(False)
        pytest.raises(BlockingIOError, listener.accept)
        pytest.raises(BlockingIOError, far.recv, 1)
    site.assert_read_ahead()
    assert sorted(os.listdir(scratch)) == ["kept", "log", "mapped", "rows"]
    assert ((scratch / "kept").read_text(), (scratch / "log").read_text()) == ("kept", "")
    assert os.listdir(site.source) == ["images"]
    assert "from the scout" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda path: time.sleep(100), "the scout hung"),
        (lambda path: ctypes.string_at(0), "the scout crashed"),
        (lambda path: checksum(path.replace("/images/", "/images/../other/")), None),
        (
            lambda path: checksum(random.Random(path).choice(sorted(Path(path).parent.iterdir()))),
            "the scout was wrong",
        ),
    ],
    ids=["hang", "crash", "other files", "wrong files"],
)
def test_inference_takes_over_from_a_scout_that_fails(fault, said, site, run_job, monkeypatch):
    monkeypatch.setattr(forks, "HANG_SECONDS", 1)
    names = sorted(make_files(site.source, 1000))
    if not said:
        make_files(site.source, 1000, "other/{group}/{number}.jpg")
    dataset = Files(site.mount, names, lambda path: fault(path) if is_scout() else checksum(path))

    def job():
        list(os.walk(site.mount))
        return sum(train(data.DataLoader(dataset, 10, collate_fn=list)), [])

    assert run_job(job) == [checksum(site.source / name) for name in names]
    assert "read in that order" in site.sentences()
    assert not said or said in site.sentences()


def test_a_dataset_that_hangs_only_when_it_decodes_is_still_scouted(site, run_job):
    names = make_files(site.source, 1000)

    def read(path):
        checksum(path)
        if is_scout():
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(100)

    def job():
        steps = iter(data.DataLoader(Files(site.mount, names, read), 10, shuffle=True, collate_fn=list))
        train(itertools.islice(steps, 1))
        train(steps)

    run_job(job)
    site.assert_read_ahead()


@pytest.mark.parametrize("python", [sys.executable, *os.environ.get("OTHER_PYTHONS", "").split()])
def test_a_call_stops_at_its_first_open_or_cold_read(python, library, tmp_path):
    """Tracing differs between versions of Python. `OTHER_PYTHONS` names more to try."""
    script = Path(__file__).with_name("stopped_calls.py")
    seen, touched, went_on = json.loads(subprocess.check_output([python, script, library, tmp_path]))
    assert list(seen.values()) == [[["a"], ["b"], ["c"]]] * 5
    assert touched == [[[8192], [65536]]] * 2
    assert not went_on


def test_it_dies_with_the_job(site):
    names = make_files(site.source, 50)
    script = (
        "import itertools, sys, support, torch\n"
        "files = support.Files(sys.argv[1], sys.argv[2:])\n"
        "steps = iter(torch.utils.data.DataLoader(files, sampler=itertools.cycle(range(50))))\n"
        "next(steps); support.let_scouts_finish(0.5); print(*support.scouts(), flush=True); input()"
    )
    with run_python(site, script, site.mount, *names, stdin=subprocess.PIPE) as (run, _):
        (scout,) = run.stdout.readline().split()
        stat = Path(f"/proc/{scout}/stat")
        os.kill(int(stat.read_text().split()[3]), signal.SIGKILL)
        assert run.wait(30) == -signal.SIGKILL
    with contextlib.suppress(FileNotFoundError):
        assert stat.read_text().split()[2] == "Z"


def test_a_scout_does_not_report_its_errors(site, run_job):
    """Python reads source files to print one that cannot be raised, which costs more than a call."""
    names = make_files(site.source)

    class Noisy:
        def __del__(self):
            raise ValueError

    def read(path):
        Noisy()
        return checksum(path)

    def job():
        sys.unraisablehook = lambda _: is_scout() and os._exit(1)
        train(data.DataLoader(Files(site.mount, names, read), 10, shuffle=True))

    run_job(job)
    site.assert_read_ahead()


def test_an_abandoned_epoch_leaves_no_scout(site, run_job):
    names = make_files(site.source, 50)

    def job():
        loader = data.DataLoader(Files(site.mount, names), sampler=itertools.cycle(range(50)))
        steps = iter(loader)
        train(itertools.islice(steps, 1), patience=0.2)
        running = scouts()
        del steps
        train([None])
        return len(running), scouts()

    assert run_job(job) == (1, [])


JOB = """
import sys, sitecustomize, support, torch

if __name__ == "__main__":
    print(sitecustomize.MARK, sys.path[1:3], [type(finder).__name__ for finder in sys.meta_path[:1]])
    support.seed_all()
    files = support.Files(sys.argv[1], sys.argv[2:], support.augmented)
    for method in ("fork", "spawn", "forkserver"):
        options = dict(num_workers=1, multiprocessing_context=method, collate_fn=list)
        print(support.train(torch.utils.data.DataLoader(files, 20, shuffle=True, **options)))
    sys.exit(7)
"""


def test_run_changes_no_output_under_any_start_method(site, tmp_path):
    names = make_files(site.source)
    own = tmp_path / "own"
    own.mkdir()
    (own / "sitecustomize.py").write_text("MARK = 'the own one ran'")
    with run_python(site, JOB, site.mount, *names, python_path=[own]) as (run, _):
        output = run.communicate()[0]
    site.assert_read_ahead()
    environment = os.environ | {"PYTHONPATH": f"{own}:{Path(__file__).parent}"}
    command = [sys.executable, tmp_path / "job.py", site.source, *names]
    bare = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    assert (run.returncode, output) == (bare.returncode, bare.stdout)
    assert run.returncode == 7 and output.startswith("the own one ran")


def test_hints_fetch_nothing_that_their_user_cannot_read(tmp_path_factory, run_job):
    """It needs root, to mount for other users."""
    work = Path(os.path.realpath(tmp_path_factory.mktemp("users")))
    source, mount = work / "source", work / "mount"
    mount.mkdir()
    closed = make_files(source, 20, "closed/{number}.jpg")
    secret = make_files(source, 20, "secret/{number}.jpg")
    public = make_files(source, 20, "public/{number}.jpg")
    (source / "closed").chmod(0o700)
    for name in secret:
        (source / name).chmod(0o600)
    subprocess.run(
        [BINARY, "mount", source, mount, "--cache-dir", work / "cache", "--allow-other", "--daemon"]
    )

    def hint():
        os.chdir(mount)
        os.setgroups([])
        os.setgid(65534)
        os.setuid(65534)
        for names in (closed, secret, ["missing", "../../etc/passwd", "/etc/passwd"], public):
            reads = [channel.Read(sample, (b".", os.fsencode(name))) for sample, name in enumerate(names)]
            channel.Channel(channel.new_id()).send(reads)

    try:
        run_job(hint, scout=False)
        site = Site(source, mount)
        while site.status()["cached_files"] < len(public):
            time.sleep(0.05)
        time.sleep(0.2)
        assert site.status()["totals"]["source_bytes_read"] == len(public) * FILE_BYTES
    finally:
        subprocess.run([BINARY, "unmount", mount])


def test_what_the_jobs_signal_handler_raises_reaches_the_job(site, run_job, monkeypatch):
    names = make_files(site.source, 20)
    monkeypatch.setattr(native, "fork", lambda _: signal.raise_signal(signal.SIGUSR1))

    def preempted(_number, _frame):
        raise TimeoutError("preempted")

    def job():
        signal.signal(signal.SIGUSR1, preempted)
        try:
            train(data.DataLoader(Files(site.mount, names), 2, shuffle=True))
        except TimeoutError as error:
            return str(error)

    assert run_job(job) == "preempted"


def test_a_named_pipe_keeps_its_bytes_for_the_job(site, run_job, tmp_path):
    names, pipe = make_files(site.source), tmp_path / "pipe"
    os.mkfifo(pipe)

    def read(path):
        if is_scout():
            with contextlib.suppress(OSError):
                os.read(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), 1)
        return Path(path).read_bytes()

    def job():
        ours = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        os.write(ours, b"bytes")
        train(data.DataLoader(Files(site.mount, names, read), 4, shuffle=True))
        return os.read(ours, 9)

    assert run_job(job) == b"bytes"
    assert "order from the scout" in site.sentences()
