"""The wrapper against a stand-in for the command, which records what it is told."""

import copy
import itertools
import json
import pickle
import random
import sys
import warnings

import numpy
import pytest
import torch
from torch.utils import data
from torchvision.datasets import ImageFolder

import foreread
from foreread import _sidecar

N = 24
MODULE_RNG = numpy.random.default_rng()


@pytest.fixture
def told(tmp_path, monkeypatch):
    log, command = tmp_path / "log", tmp_path / "foreread"
    log.touch()
    command.write_text(
        f"#!{sys.executable} -S\nimport json, sys\n"
        f"print(json.dumps([sys.argv[1:], sys.stdin.read().splitlines()]), file=open({str(log)!r}, 'a'))\n"
    )
    command.chmod(0o755)
    monkeypatch.setenv("FOREREAD", str(command))
    monkeypatch.setattr(_sidecar, "PATIENCE_SECONDS", 60)
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


class Augmented(data.Dataset):
    def __len__(self):
        return N

    def __getitem__(self, index):
        return index, torch.rand(()).item(), random.random(), numpy.random.rand()


class Balanced:
    """Draws as it goes, reuses its batch, and carries shuffled state from one epoch to the next."""

    def __init__(self):
        self.classes = {0: numpy.arange(N // 2), 1: list(range(N // 2, N))}
        self.epochs_finished = 0

    def __len__(self):
        return 6

    def __iter__(self):
        batch = []
        for _ in range(6):
            numpy.random.shuffle(self.classes[0])
            random.shuffle(self.classes[1])
            batch[:] = self.classes[0][0], self.classes[1][self.epochs_finished]
            yield batch
        self.epochs_finished += 1


class FromModule(data.Sampler):
    def __len__(self):
        return N

    def __iter__(self):
        return iter(MODULE_RNG.permutation(N))


class Eager(FromModule):
    def __iter__(self):
        return iter(torch.randperm(N))


class Unrepeatable(FromModule):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.SystemRandom().sample(range(10**9), N))


SAMPLERS = {
    "weighted": lambda g: ("sampler", data.WeightedRandomSampler(range(1, N + 1), N)),
    "random": lambda g: ("sampler", data.RandomSampler(range(N))),
    "shared generator": lambda g: ("sampler", data.RandomSampler(range(N), generator=g)),
    "replacement": lambda g: ("sampler", data.RandomSampler(range(N), True, 100, generator=g)),
    "subset": lambda g: ("sampler", data.SubsetRandomSampler(range(N))),
    "module's generator": lambda g: ("sampler", FromModule()),
    "eager": lambda g: ("sampler", Eager()),
    "list": lambda g: ("sampler", list(range(N))),
    "batches": lambda g: (
        "batch_sampler",
        data.BatchSampler(data.RandomSampler(range(N), generator=g), 5, False),
    ),
    "balanced": lambda g: ("batch_sampler", Balanced()),
}


def train(name, wrap, workers=0):
    """All that a job sees of its samples and generators, over epochs of which one is cut short."""
    torch.manual_seed(1)
    random.seed(1)
    numpy.random.seed(1)
    MODULE_RNG.bit_generator.state = numpy.random.default_rng(1).bit_generator.state
    generator = torch.Generator().manual_seed(1)
    role, sampler = SAMPLERS[name](generator)
    loader = data.DataLoader(Augmented(), collate_fn=list, num_workers=workers, **{role: wrap(sampler)})
    seen = []
    for steps in (None, 2, None):
        for batch in itertools.islice(loader, steps):
            seen.append([[float(value) for value in sample] for sample in batch])
            seen.append([torch.rand((), generator=generator).item(), torch.rand(()).item()])
    return seen


@pytest.mark.parametrize("name", SAMPLERS)
def test_order_and_generators_are_untouched(name, told):
    assert train(name, lambda s: foreread.hinted(s, "/data")) == train(name, lambda s: s)
    assert len(told()) == 3


def test_forked_workers_change_nothing_and_send_nothing(told):
    assert train("weighted", lambda s: foreread.hinted(s, "/data"), 2) == train("weighted", lambda s: s, 2)
    assert len(told()) == 3


@pytest.mark.parametrize("name", SAMPLERS)
def test_each_epoch_is_announced(name, told):
    sampler = foreread.hinted(SAMPLERS[name](torch.Generator())[1], range(N), path="/data")
    epochs = [[str(index) for item in sampler for index in numpy.ravel(item)] for _ in range(2)]
    assert told() == [[["hint", "/data", "--indices", "-", "--len", str(N)], epoch] for epoch in epochs]


def test_an_unrepeatable_order_is_announced_too(told):
    sampler = foreread.hinted(Unrepeatable(), "/data")
    assert [str(index) for index in sampler] == told()[0][1]
    assert sampler.epoch == 1


def test_an_endless_sampler_is_announced_by_windows(told):
    sampler = foreread.hinted(itertools.count(), "/data")
    assert list(itertools.islice(sampler, 70_000)) == list(range(70_000))
    assert [lines[0] for _, lines in told()] == ["0", "65536"]


def test_evident_files_are_sent_once(told, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/1.jpg", "a/2.jpg", "b/3.jpg"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).touch()
    folder = ImageFolder("set")
    sampler = foreread.hinted([3, 0], data.Subset(folder, [2]) + folder)
    assert list(sampler) == list(sampler) == [3, 0]
    files = [f"{tmp_path}/set/{name}" for name in ("b/3.jpg", "a/1.jpg", "a/2.jpg", "b/3.jpg")]
    indices = [["hint", files[0], "--indices", "-", "--len", "4"], ["3", "0"]]
    assert told() == [[["hint", files[0], "--list", "-"], files], indices, indices]


def test_a_dataset_with_no_evident_place_is_refused():
    with pytest.raises(ValueError, match="pass files="):
        foreread.hinted([0], Augmented())


def test_it_stands_in_for_the_sampler(told):
    inner = data.DistributedSampler(range(N), 2, 1)
    sampler = foreread.hinted(inner, "/data")
    sampler.set_epoch(3)
    sampler.seed = 7
    # Lightning shards again any sampler that fails this.
    assert isinstance(sampler, data.DistributedSampler) and isinstance(sampler, foreread.Hinted)
    assert (inner.epoch, inner.seed, len(sampler)) == (3, 7, N // 2)
    assert (
        list(sampler)
        == list(pickle.loads(pickle.dumps(sampler)))
        == list(copy.deepcopy(sampler))
        == list(inner)
    )


@pytest.mark.parametrize(
    ("command", "items", "reason"),
    [
        (None, [2, 0, 1], "foreread"),
        ("/no/such/command", [2, 0, 1], "No such file"),
        (None, ["a"], "not indices"),
    ],
)
def test_it_warns_once_and_goes_on(command, items, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(_sidecar, "PATIENCE_SECONDS", 60)
    if command:
        monkeypatch.setenv("FOREREAD", command)
    sampler = foreread.hinted(items, tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(sampler) == list(sampler) == items
    assert [warning.category for warning in caught] == [foreread.HintWarning]
    assert reason in str(caught[0].message).partition(":")[2]
