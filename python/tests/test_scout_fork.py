"""The job does not notice that it is forked: not in its libraries, memory, files, children or signals."""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
import torch
from support import BINARY, FILES, Files, checksum, make_files, scouts, train
from torch.utils import data

from foreread._scout import memory, native, paths

MIB = 1 << 20


def endless(site, names):
    """Its scout lives until the loader is dropped."""
    return iter(data.DataLoader(Files(site.mount, names), 4, sampler=itertools.cycle(range(len(names)))))


def test_no_fork_handler_runs_in_the_job(site, run_job):
    """OpenBLAS's stops its threads, also in the middle of another thread's product."""
    names, ran = make_files(site.source, 20), []

    def job():
        handler = ctypes.CFUNCTYPE(None)(lambda: ran.append("C"))
        getattr(ctypes.CDLL(None), "__register_atfork")(handler, handler, None, None)
        os.register_at_fork(before=lambda: ran.append("Python"), after_in_parent=lambda: ran.append("Python"))
        steps = endless(site, names)
        next(steps)
        return len(scouts()), ran

    assert run_job(job) == (1, [])


def in_the_heap():
    """Once it has freed a large block, glibc cuts others up to that size from its heap."""
    torch.ones(24 * MIB, dtype=torch.uint8)
    return [torch.ones(MIB, dtype=torch.uint8) for _ in range(400)]


def with_no_header():
    block = numpy.frombuffer(mmap.mmap(-1, 400 * MIB, flags=mmap.MAP_PRIVATE), "u1")
    block += 1
    return [block]


STATES = {
    "one tensor": lambda: [torch.ones(100 * MIB)],
    "arrays": lambda: [numpy.ones(MIB) for _ in range(50)],
    "in the heap": in_the_heap,
    "another allocator's": with_no_header,
}


@pytest.mark.parametrize("state", STATES)
def test_the_job_copies_none_of_the_state_that_it_rewrites(state, site, run_job):
    """Each copy is a page fault, and so is the first write after a fork whose child has gone."""
    names = make_files(site.source, 20)

    def job():
        ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE, so that faults count pages.
        blocks, steps = STATES[state](), endless(site, names)
        next(steps)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for block in blocks:
            block += 1
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
        running = len(scouts())
        # A later fork of the job's own has all of it again.
        if (child := os.fork()) == 0:
            os._exit(int(any(block[len(block) // 2] != 2 for block in blocks)))
        return running, faults * mmap.PAGESIZE // MIB, os.waitpid(child, 0)[1]

    running, copied_mib, status = run_job(job)
    assert (running, status) == (1, 0) and copied_mib < 40


def test_a_dataset_reads_its_own_large_arrays_and_mappings(site, run_job, tmp_path):
    names = make_files(site.source)
    (tmp_path / "names").write_bytes(b"".join(name.encode().ljust(5000) for name in names))

    def job():
        private, shared = numpy.zeros((FILES, 20_000), "i4"), torch.zeros(FILES, 2000).share_memory_()
        private[:, 9_000] = random.sample(range(FILES), FILES)
        shared[:, 900] = torch.randperm(FILES)
        mapped = numpy.memmap(tmp_path / "names", "S5000", "r")

        class Indirect:
            def __len__(self):
                return FILES

            def __getitem__(self, index):
                private[index, 0] += 1
                return checksum(site.mount / mapped[int(shared[private[index, 9_000], 900])].decode().strip())

        train(data.DataLoader(Indirect(), 10, shuffle=True))
        return set(private[:, 0].tolist())

    assert run_job(job) == {1}
    site.assert_read_ahead()


def test_the_scout_holds_none_of_the_jobs_files_or_locks(site, run_job):
    names, scratch = make_files(site.source, 20), site.mount / "scratch"

    def job():
        scratch.mkdir()
        with open(scratch / "features", "w+b", 0) as file:
            file.write(b"x")
            fcntl.flock(file, fcntl.LOCK_EX)
            with mmap.mmap(file.fileno(), 1), mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY):
                steps = endless(site, names)
                next(steps)
        with open(scratch / "features") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (scout,) = scouts()
        held = subprocess.run(["ls", "-l", f"/proc/{scout}/fd"], capture_output=True, text=True).stdout
        return held + Path(f"/proc/{scout}/maps").read_text()

    held = run_job(job)
    assert "/dev/null" in held and "scratch" not in held


def test_the_job_neither_waits_for_the_scout_nor_hears_of_its_end(site, run_job):
    names, heard = make_files(site.source, 20), []

    def job():
        signal.signal(signal.SIGCHLD, lambda *_: heard.append(1))
        steps = endless(site, names)
        next(steps)
        (scout,) = scouts()
        pytest.raises(ChildProcessError, os.wait)
        del steps
        while os.path.exists(f"/proc/{scout}"):
            time.sleep(0.01)
        return heard

    assert run_job(job) == []


def test_an_interrupt_at_any_moment_leaves_signals_and_imports_as_they_were(site, run_job):
    names = make_files(site.source, 20)

    def job():
        import _imp

        next(endless(site, names))
        for moment in itertools.count():
            returns = itertools.count()

            def interrupt(frame, event, _, moment=moment, returns=returns):
                is_near_the_fork = frame.f_code.co_name in ("fork", "_fork", "start")
                if is_near_the_fork and event == "c_return" and next(returns) == moment:
                    raise KeyboardInterrupt

            steps = endless(site, names)
            sys.setprofile(interrupt)
            try:
                next(steps)
                return moment
            except KeyboardInterrupt:
                assert not signal.pthread_sigmask(signal.SIG_BLOCK, []) and not _imp.lock_held()
            finally:
                sys.setprofile(None)

    assert run_job(job) > 3


@pytest.mark.parametrize("spare_mib", [[20], [10_000, -1]], ids=["at the fork", "later"])
def test_there_is_no_scout_where_memory_has_no_room(spare_mib, site, run_job, monkeypatch):
    names = sorted(make_files(site.source))
    spare = itertools.chain(spare_mib, itertools.repeat(spare_mib[-1]))
    monkeypatch.setattr(memory.Memory, "spare_bytes", lambda _: next(spare) * MIB)

    def job():
        list(os.walk(site.mount))
        steps = endless(site, names)
        train(itertools.islice(steps, 100))
        return scouts()

    assert run_job(job) == []
    assert "memory has no room for the scout" in site.sentences()


CGROUPS = {
    b"cgroup2": ("0::/pod/job", "memory.max", "memory.current", "inactive_file", "max"),
    b"cgroup": (
        "4:memory:/pod/job",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        "9223372036854771712",
    ),
}


@pytest.mark.parametrize("kind", CGROUPS)
def test_the_room_is_that_of_the_tightest_cgroup_shared_among_ranks(kind, tmp_path, monkeypatch):
    membership, limit, usage, cache, unlimited = CGROUPS[kind]
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job" / limit).write_text(f"{unlimited}\n")
    (tmp_path / "pod" / limit).write_text(f"{1000 * MIB}\n")
    (tmp_path / "pod" / usage).write_text(f"{900 * MIB}\n")
    (tmp_path / "pod/memory.stat").write_text(f"anon 7\n{cache} {64 * MIB}\n")
    read, own = memory._read, {b"/proc/self/cgroup": f"1:cpu:/\n{membership}\n".encode()}
    monkeypatch.setattr(memory, "_read", lambda path: own.get(path) or read(path))
    monkeypatch.setattr(
        memory, "mount_table", lambda: [paths.Mount(b"/", bytes(tmp_path), kind, [b"memory"])]
    )
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.Memory().share_bytes() == 25 * MIB


def test_the_library_loads_from_a_noexec_directory(site, run_job, library, tmp_path, monkeypatch):
    names, closed = make_files(site.source), tmp_path / "noexec"
    closed.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "noexec", "none", closed], check=True)
    try:
        (closed / "libscout.so").write_bytes(Path(library).read_bytes())
        monkeypatch.setattr(native, "LIBRARY", str(closed / "libscout.so"))
        run_job(lambda: train(data.DataLoader(Files(site.mount, names), 10, shuffle=True)))
    finally:
        subprocess.run(["umount", "-l", closed])
    site.assert_read_ahead()


def test_each_source_is_scouted_when_it_is_a_mount_point_itself(tmp_path):
    """A NAS always is. Two runs are nested here, and each names one source."""
    sources = [tmp_path / "a", tmp_path / "b"]
    script = (
        "import sys, support, torch\n"
        "files = support.Files('/', [f'{root}/{i}.jpg' for root in sys.argv[1:] for i in range(50)])\n"
        "support.train(torch.utils.data.DataLoader(files, 10, shuffle=True))\n"
        "for root in sys.argv[1:]: support.subprocess.run([support.BINARY, 'status', root])"
    )
    with contextlib.ExitStack() as stack:
        command = []
        for source in sources:
            source.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "none", source], check=True)
            stack.callback(subprocess.run, ["umount", "-l", source])
            make_files(source, 50, "{number}.jpg")
            command += [BINARY, "run", source, "--cache-dir", f"{source}.cache", "--"]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        said = subprocess.check_output([*command, sys.executable, "-c", script, *sources], env=environment)
    assert said.count(b"order from the scout") == 2, said


def test_a_later_run_removes_a_killed_runs_files_and_no_others(site, tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    command = [BINARY, "run", site.mount, "--", "sh", "-c", "echo; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
    with subprocess.Popen(command, **pipes) as living:
        living.stdout.readline()
        kept = os.listdir(temporary)
        with subprocess.Popen(command, start_new_session=True, **pipes) as killed:
            killed.stdout.readline()
            os.killpg(killed.pid, signal.SIGKILL)
        subprocess.run(command, input=b"\n", env=environment, check=True)
        assert os.listdir(temporary) == kept != []
