"""Files that a worker draws for itself are named by its shadow, once the job waits for them."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import Files, checksum, is_scout, make_files, run_python, scouts, seed_all
from torch.utils import data

from foreread._scout import shadow

COUNT = 800


def slowly(path):
    """The source here is a local disk, so this blocks the worker as a NAS would, until it has a shadow."""
    if not is_scout():
        time.sleep(0.002 if scouts() else 0.02)
    return checksum(path)


class Mosaic(Files):
    def __len__(self):
        return COUNT // 4

    def __getitem__(self, index):
        four = [index, *random.choices(range(COUNT), k=3)]
        random.shuffle(four)
        return [self.read(self.paths[each]) for each in four]


class Unpaired(Files):
    """As in CycleGAN, the index gives the first file, and the second is drawn."""

    def __len__(self):
        return COUNT // 2

    def __getitem__(self, index):
        return self.read(self.paths[index]), self.read(random.choice(self.paths[COUNT // 2 :]))


def mix(samples):
    return [(sample, random.random()) for sample in samples]


class Stream(data.IterableDataset):
    def __init__(self, root, names, read):
        self.files = Files(root, names, read)

    def __iter__(self):
        worker = data.get_worker_info()
        indices = list(range(worker.id, COUNT, worker.num_workers) if worker else range(COUNT))
        random.shuffle(indices)
        return (self.files[index] for index in indices)


@pytest.mark.parametrize(
    ("kind", "batch_size", "options"),
    [
        (Mosaic, 2, {"num_workers": 2, "shuffle": True}),
        (Mosaic, 2, {"num_workers": 2, "shuffle": True, "persistent_workers": True}),
        # Half the epoch is in the workers' first batches, and the collator draws too.
        (Mosaic, 50, {"num_workers": 2, "shuffle": True, "collate_fn": mix}),
        (Unpaired, 4, {"num_workers": 2, "shuffle": True}),
        (Stream, 8, {"num_workers": 2}),
        (Stream, 8, {}),
    ],
)
def test_drawn_files_are_read_ahead_and_the_batches_stay_the_same(
    kind, batch_size, options, site, run_job, monkeypatch
):
    # On a busy machine a shadow would get no time. A short lead keeps it alive until the epoch ends.
    monkeypatch.setattr(os, "sched_setscheduler", lambda *_: None)
    monkeypatch.setattr(shadow, "LEAD_FILES", 64)
    names = make_files(site.source, COUNT)

    def job(root, read):
        seed_all()
        loader = data.DataLoader(kind(root, names, read), batch_size, **{"collate_fn": list} | options)
        return [list(loader) for _ in range(2)]

    assert run_job(lambda: job(site.mount, slowly)) == run_job(
        lambda: job(site.source, checksum), scout=False
    )
    site.assert_foreseen(0.7)


JOB = """
import os, sys, support, torch, test_scout_shadows as tests

# A worker runs this too. On a busy machine a shadow would get no time.
os.sched_setscheduler = lambda *_: None
if scout := sys.modules.get("_foreread_scout.shadow"):
    scout.LEAD_FILES = 64

if __name__ == "__main__":
    kind, batch_size, method, read, root, *names = sys.argv[1:]
    support.seed_all()
    dataset = getattr(tests, kind)(root, names, getattr(tests, read))
    options = dict(num_workers=2, multiprocessing_context=method, persistent_workers=True, collate_fn=list)
    loader = torch.utils.data.DataLoader(dataset, int(batch_size), **options)
    print([list(loader) for _ in range(2)])
"""


@pytest.mark.parametrize(
    ("kind", "batch_size", "method"), [("Mosaic", "2", "spawn"), ("Stream", "8", "forkserver")]
)
def test_a_worker_that_is_no_fork_of_the_job_has_a_shadow(kind, batch_size, method, site, tmp_path):
    names = make_files(site.source, COUNT)
    loader, tests = [kind, batch_size, method], Path(__file__).parent
    with run_python(site, JOB, *loader, "slowly", site.mount, *names, python_path=[tests.parent]) as (run, _):
        output = run.communicate()[0]
    site.assert_foreseen(0.7)
    environment = os.environ | {"PYTHONPATH": f"{tests.parent}:{tests}"}
    command = [sys.executable, tmp_path / "job.py", *loader, "checksum", site.source, *names]
    assert output == subprocess.check_output(command, env=environment, text=True)


def test_a_job_that_does_not_wait_has_no_shadow(site, run_job):
    names = make_files(site.source, COUNT)

    def job():
        dataset = Stream(site.source, names, lambda path: (checksum(path), scouts())[1])
        return [
            time.sleep(0.02) or batch
            for batch in data.DataLoader(dataset, 24, num_workers=2, collate_fn=list)
        ]

    assert not any(map(any, run_job(job)))


def test_a_shadow_runs_at_idle_priority_and_stops_if_it_does_not_help(site, run_job):
    names = make_files(site.source, COUNT)

    def read(path):
        if not is_scout():
            time.sleep(0.006)
        return checksum(path), [os.sched_getscheduler(pid) for pid in scouts()]

    def job():
        loader = data.DataLoader(Stream(site.mount, names, read), None, num_workers=1)
        return [policies for _, policies in loader]

    seen = run_job(job)
    assert seen.count([os.SCHED_IDLE]) > 0 and seen.count([]) > COUNT // 4
    assert not any(set(policies) - {os.SCHED_IDLE} for policies in seen)
