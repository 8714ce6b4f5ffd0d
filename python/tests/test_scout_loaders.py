"""The kinds of loader that public training jobs have. Each must be read ahead, in its cold epoch."""

import asyncio
import contextlib
import itertools
import logging
import os
import random
import subprocess
import threading
from pathlib import Path

import numpy
import pytest
import torch
import torchvision
from support import FILES, Files, checksum, make_files, train
from torch.utils import data

import foreread
from foreread import _stream
from foreread._scout.probes import Probes


def shuffled(dataset, **options):
    return data.DataLoader(dataset, **{"batch_size": 10, "shuffle": True, "collate_fn": list} | options)


def weighted(root, names):
    sampler = data.WeightedRandomSampler([1 + i % 3 for i in range(FILES)], FILES)
    return shuffled(Files(root, names), shuffle=False, sampler=sampler, num_workers=2)


def string_keys(root, names):
    class ByName:
        def __getitem__(self, name):
            return checksum(root / name)

    return data.DataLoader(ByName(), batch_sampler=[names[i : i + 10] for i in range(0, FILES, 10)])


def tuple_keys(root, names):
    class Flagged(Files):
        def __getitem__(self, key):
            _, index = key
            return super().__getitem__(index)

    return data.DataLoader(Flagged(root, names), 10, sampler=[(True, i) for i in range(FILES)])


def only_getitems(root, names):
    class Batched:
        def __len__(self):
            return FILES

        def __getitems__(self, indices):
            return [checksum(root / names[index]) for index in indices]

    return shuffled(Batched())


def index_is_a_list(root, names):
    class Batched(Files):
        def __getitem__(self, indices):
            return [checksum(self.paths[index]) for index in indices]

    sampler = data.BatchSampler(data.RandomSampler(names), 10, False)
    return data.DataLoader(Batched(root, names), None, sampler=sampler)


def index_is_a_bucket(root, names):
    """As in sd-scripts, whose collate function also tells the dataset to shuffle its buckets."""

    class Buckets(Files):
        is_shuffled = False

        def __len__(self):
            return FILES // 6

        def __getitem__(self, index):
            return [checksum(path) for path in self.paths[6 * index : 6 * index + 6]]

    def collate(batches):
        dataset = data.get_worker_info().dataset
        if not dataset.is_shuffled:
            dataset.is_shuffled = True
            random.Random(7).shuffle(dataset.paths)
        return batches[0]

    return shuffled(Buckets(root, names), batch_size=1, num_workers=1, collate_fn=collate)


def bare_excepts(root, names):
    class Retrying(Files):
        def __getitem__(self, index):
            while True:
                try:
                    try:
                        return checksum(self.paths[index])
                    except:  # noqa: E722
                        index = random.randrange(FILES)
                except:  # noqa: E722
                    index = random.randrange(FILES)

    return shuffled(Retrying(root, names))


def under_a_lock(root, names):
    lock = threading.Lock()

    def read(path):
        with lock:
            return torchvision.io.read_file(path).sum()

    return shuffled(Files(root, names, read))


def probes_first(root, names):
    def read(path):
        assert not os.path.exists(path + ".npy") and os.path.isdir(os.path.dirname(path))
        assert os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path)
        return checksum(Path(os.path.realpath(path)).resolve(strict=True))

    return shuffled(Files(root, names, read))


def relative_paths(root, names):
    os.chdir(root / "images")
    return shuffled(Files("./..", names))


def links_into_the_mount(root, names):
    farm = root.parent / "farm"
    farm.mkdir()
    (root.parent / "data").symlink_to(root.name)
    for number, name in enumerate(names):
        (farm / str(number)).symlink_to(f"../data/{name}")
    return shuffled(Files(farm, map(str, range(FILES))))


def links_inside_the_mount(root, names):
    (root / "split").mkdir()
    (root / "pictures").symlink_to("images")
    for number, name in enumerate(names):
        target = name.replace("images", "pictures")
        (root / f"split/{number}.jpg").symlink_to(f"../{target}" if number % 2 else root / target)
    return shuffled(Files(root, [f"split/{number}.jpg" for number in range(FILES)]))


def an_index_opened_first(root, names):
    (root / "index.txt").write_text("\n".join(names))

    class Lazy:
        names = None

        def __len__(self):
            return FILES

        def __getitem__(self, index):
            self.names = self.names or (root / "index.txt").read_text().split()
            return checksum(root / self.names[index])

    return shuffled(Lazy())


def unrelated_pairs(root, names):
    class Pairs(Files):
        def __len__(self):
            return FILES // 2

        def __getitem__(self, index):
            return [torchvision.io.read_file(path).sum() for path in self.paths[2 * index : 2 * index + 2]]

    return shuffled(Pairs(root, names), batch_size=5)


def through_a_program(root, names):
    return shuffled(Files(root, names, lambda path: subprocess.check_output(["cksum", path])))


def asks_about_the_machine(root, names):
    """As h5py does when it is imported."""

    def read(path):
        with contextlib.suppress(OSError):
            subprocess.run(["true"])
        return checksum(path)

    return shuffled(Files(root, names, read))


def in_a_thread(root, names):
    def read(path):
        reader = threading.Thread(target=numpy.fromfile, args=(path, "u1"))
        reader.start()
        reader.join()

    return shuffled(Files(root, names, read))


def set_up_in_the_worker(root, names):
    def start(_):
        data.get_worker_info().dataset.read = checksum

    return shuffled(Files(root, names, None), num_workers=2, worker_init_fn=start)


def several_files_or_none(root, names):
    """As in a chat, which has up to three images."""
    remaining, generator = iter(names), random.Random(0)
    chats = [list(itertools.islice(remaining, generator.choice([0, 1, 1, 2, 3]))) for _ in range(400)]

    class Chats:
        def __len__(self):
            return len(chats)

        def __getitem__(self, index):
            return [checksum(root / name) for name in chats[index]]

    return shuffled(Chats())


def opened_by_the_collator(root, names):
    return shuffled(Files(root, names, str), collate_fn=lambda paths: [checksum(path) for path in paths])


def behind_an_event_loop(root, names):
    """As in zarr."""

    def read(path):
        async def in_a_thread():
            return await asyncio.to_thread(checksum, path)

        return asyncio.run(in_a_thread())

    return shuffled(Files(root, names, read))


def logs_before_it_sets_up(root, names):
    """As in MLPerf Storage's DLIO."""

    def start(_):
        (root.parent / "logs").mkdir(exist_ok=True)
        logging.getLogger().addHandler(logging.FileHandler(root.parent / "logs/worker.log"))
        data.get_worker_info().dataset.read = checksum

    return shuffled(Files(root, names, None), num_workers=2, worker_init_fn=start)


def iterable_wrapper(root, names):
    """As detectron2's ToIterableDataset."""

    class Wrapper(data.IterableDataset):
        def __init__(self):
            self.dataset, self.sampler = Files(root, names), torch.randperm(FILES).tolist()

        def __iter__(self):
            worker = data.get_worker_info()
            for index in itertools.islice(self.sampler, worker.id, None, worker.num_workers):
                yield self.dataset[index]

    return data.DataLoader(Wrapper(), 10, num_workers=2)


@pytest.mark.parametrize(
    "loader",
    [
        *(weighted, string_keys, tuple_keys, only_getitems, index_is_a_list, index_is_a_bucket, bare_excepts),
        *(under_a_lock, probes_first, relative_paths, links_into_the_mount, links_inside_the_mount),
        *(an_index_opened_first, unrelated_pairs, through_a_program, in_a_thread, set_up_in_the_worker),
        *(several_files_or_none, opened_by_the_collator, behind_an_event_loop, logs_before_it_sets_up),
        *(asks_about_the_machine, iterable_wrapper),
    ],
)
def test_it_is_read_ahead(loader, site, run_job):
    names = make_files(site.source)
    assert run_job(lambda: len(train(loader(site.mount, names))))
    site.assert_read_ahead()


def test_masks_and_captions_come_along(site, run_job):
    names = make_files(site.source, 300)
    make_files(site.source, 300, "masks/{group}/{number}_mask.png")
    make_files(site.source, 300, "images/{group}/{number}.txt", b"a caption")

    def read(path):
        mask = path.replace("/images/", "/masks/").replace(".jpg", "_mask.png")
        return checksum(path), checksum(mask), checksum(path.replace(".jpg", ".txt"))

    run_job(lambda: train(shuffled(Files(site.mount, names, read), batch_size=4)))
    site.assert_read_ahead()


def test_two_loaders_at_once(site, run_job):
    sets = [make_files(site.source, 300, kind + "/{number}.jpg") for kind in ("labelled", "unlabelled")]

    def job():
        train(zip(*(shuffled(Files(site.mount, names), batch_size=5) for names in sets), strict=True))

    run_job(job)
    site.assert_read_ahead()


def test_each_epoch_of_persistent_workers_is_counted(site, run_job):
    names = make_files(site.source)
    run_job(lambda: train(shuffled(Files(site.mount, names), num_workers=2, persistent_workers=True), 3))
    site.assert_read_ahead(0.9)
    assert site.sentences().startswith("600 files an epoch; order from the scout; epoch 3,")


def test_an_endless_sampler_is_followed_a_bounded_way_ahead(site, run_job):
    names = make_files(site.source)

    class Endless:
        def __iter__(self):
            generator = random.Random(3)
            for count in itertools.count():
                # A scout that came this far would crash, and the status would say so.
                assert count < 20_000
                yield generator.randrange(FILES)

    def job():
        loader = data.DataLoader(Files(site.mount, names), 20, sampler=Endless())
        train(itertools.islice(loader, 150), patience=1)

    run_job(job)
    site.assert_read_ahead()


def test_an_epoch_of_100_million_samples_is_not_drawn_whole(site, run_job):
    names = make_files(site.source)

    class Huge:
        def __len__(self):
            return 10**8

        def __getitem__(self, index):
            assert index < 20_000
            return checksum(site.mount / names[index % FILES])

    run_job(lambda: train(itertools.islice(data.DataLoader(Huge(), 20), 60), patience=1))
    site.assert_read_ahead()
    assert site.sentences().startswith("100,000,000 opens an epoch")


@pytest.mark.filterwarnings("error::foreread.HintWarning")
@pytest.mark.parametrize("draw", [iter, list], ids=["as it goes", "all at once"])
def test_hinted_needs_neither_the_command_nor_a_scout(draw, site, run_job, monkeypatch):
    dataset = Files(site.mount, make_files(site.source))
    monkeypatch.setenv("FOREREAD", "/bin/false")
    monkeypatch.setattr(_stream, "LEAD_FILES", 256)

    def job():
        sampler = foreread.hinted(data.RandomSampler(dataset), dataset)
        train(data.DataLoader(dataset, 10, sampler=draw(sampler)))

    run_job(job, scout=False)
    site.assert_read_ahead()


def test_a_sampler_that_changes_its_mind_gets_a_new_scout(site, run_job):
    names = make_files(site.source)
    order = list(range(FILES))

    def batches():
        for step, batch in enumerate(data.DataLoader(Files(site.mount, names), 5, sampler=order)):
            if step == 30:
                order[160:] = random.sample(order[160:], FILES - 160)
            yield batch

    def job():
        steps = batches()
        train(itertools.islice(steps, 32))
        train(steps)

    run_job(job)
    site.assert_read_ahead(0.9)


def test_a_probe_for_a_missing_companion_is_answered_without_the_mount(tmp_path):
    probes = Probes()
    answers = {probes.example_for(os.fsencode(tmp_path / f"{number}.npy")) for number in range(20)}
    ((example, is_file),) = answers
    assert not (is_file or os.path.lexists(example) or example.startswith(os.fsencode(tmp_path)))
