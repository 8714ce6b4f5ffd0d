"""Records inside large files, however they are read. Each kind must be read ahead, in its cold epoch."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import random
import sqlite3
import struct
import zipfile
import zlib
from pathlib import Path

import numpy
import pytest
import torch
from support import FILES, checksum, is_scout, make_files, scouts, train_on_records
from torch.utils import data

import foreread

ENTRY = struct.Struct("<QQ")
# Entries lie a page apart, so that the index is as cold as the records are.
ENTRY_STRIDE = 4096


@pytest.fixture
def memory():
    """It holds the records that two workers have in hand, with their index pages, several times over."""
    return "4MiB"


def record(index):
    generator = random.Random(index)
    return generator.randbytes(generator.randrange(12_000, 30_000))


EXPECTED = sorted(zlib.crc32(record(index)) for index in range(FILES))


def write_indexed(path, indices=range(FILES)):
    """A table of offsets and lengths, and then the records in another order."""
    with open(path, "wb") as file:
        offset = len(indices) * ENTRY_STRIDE
        for position in random.Random(0).sample(range(len(indices)), len(indices)):
            body = record(indices[position])
            os.pwrite(file.fileno(), ENTRY.pack(offset, len(body)), position * ENTRY_STRIDE)
            offset += os.pwrite(file.fileno(), body, offset)


def look_up(read, index):
    offset, length = ENTRY.unpack(read(index * ENTRY_STRIDE, ENTRY.size))
    return read(offset, length)


def from_mapping(mapping, index):
    return look_up(lambda offset, length: bytes(mapping[offset : offset + length]), index)


def from_file(file, index):
    return look_up(lambda offset, length: os.pread(file.fileno(), length, offset), index)


class Records:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return FILES

    def __getitem__(self, index):
        return zlib.crc32(self.read(index))


def mapped_before_the_fork(site):
    return Records(functools.partial(from_mapping, numpy.memmap(site.mount / "data", mode="r")))


def mapped_for_each_sample(site):
    return Records(lambda index: from_mapping(numpy.memmap(site.mount / "data", mode="c"), index))


def mapped_by_torch(site):
    path = site.mount / "data"
    tensor = functools.cache(lambda: torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8))
    return Records(lambda index: from_mapping(tensor().numpy(), index))


def opened_before_the_fork(site):
    return Records(functools.partial(from_file, open(site.mount / "data", "rb")))


def buffered_for_each_sample(site):
    def read(index):
        with open(site.mount / "data", "rb") as file:
            return look_up(lambda offset, length: (file.seek(offset), file.read(length))[1], index)

    return Records(read)


def in_small_pieces_by_c(site):
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    stream = functools.cache(lambda: ctypes.c_void_p(libc.fopen(bytes(site.mount / "data"), b"r")))

    def read(offset, length):
        libc.fseek(stream(), ctypes.c_long(offset), os.SEEK_SET)
        buffer = ctypes.create_string_buffer(length)
        for at in range(0, length, 1000):
            libc.fread(ctypes.byref(buffer, at), 1, min(1000, length - at), stream())
        return buffer.raw

    return Records(functools.partial(look_up, read))


def shards_opened_late(site):
    for shard in range(6):
        write_indexed(site.source / f"{shard}.shard", range(shard, FILES, 6))
    opened = functools.cache(lambda shard: numpy.memmap(site.mount / f"{shard}.shard", mode="r"))
    return Records(lambda index: from_mapping(opened(index % 6), index // 6))


def shuffled_inside_and_batched(site):
    inner, order = mapped_before_the_fork(site), numpy.random.default_rng().permutation(FILES)

    class Batched(Records):
        def __getitems__(self, indices):
            return [inner[int(order[index])] for index in indices]

    return Batched(None)


def a_zip(site):
    with zipfile.ZipFile(site.source / "data.zip", "w") as archive:
        for index in range(FILES):
            archive.writestr(str(index), record(index))
    opened = functools.cache(lambda: zipfile.ZipFile(site.mount / "data.zip"))
    return Records(lambda index: opened().read(str(index)))


def sqlite(site):
    with contextlib.closing(sqlite3.connect(site.source / "data.db")) as database, database:
        database.execute("create table records(id integer primary key, body)")
        database.executemany("insert into records values(?, ?)", [(i, record(i)) for i in range(FILES)])
    opened = functools.cache(lambda: sqlite3.connect(f"file:{site.mount}/data.db?immutable=1", uri=True))
    return Records(
        lambda index: opened().execute("select body from records where id = ?", [index]).fetchone()[0]
    )


def retrying_with_another(site):
    inner = mapped_before_the_fork(site)

    def read(index):
        while True:
            try:
                if (body := inner.read(index)).strip(b"\0"):
                    return body
            except:  # noqa: E722
                pass
            index = random.randrange(FILES)

    return Records(read)


def checks_its_index(site, on_zeros):
    """Its reader is one call of C, as far as an interrupt can tell."""
    mapping, is_spoiled = numpy.memmap(site.mount / "data", mode="r"), []

    def read(index):
        if is_spoiled:
            raise RuntimeError("the transaction has failed")
        entry = memoryview(mapping)[index * ENTRY_STRIDE :][: ENTRY.size]
        list(map(on_zeros(is_spoiled), itertools.filterfalse(None, map(sum, [entry]))))
        return from_mapping(mapping, index)

    return Records(read)


def spoiled_by_an_error(site):
    return checks_its_index(site, lambda is_spoiled: is_spoiled.append)


def crashing_on_zeros(site):
    return checks_its_index(site, lambda _: ctypes.CDLL(None).strlen)


@pytest.mark.parametrize(
    ("dataset", "workers"),
    [
        *[(mapped_before_the_fork, 2), (mapped_for_each_sample, 0), (mapped_by_torch, 2)],
        *[(opened_before_the_fork, 0), (buffered_for_each_sample, 2), (in_small_pieces_by_c, 0)],
        *[(shards_opened_late, 2), (shuffled_inside_and_batched, 0), (a_zip, 2), (sqlite, 0)],
        *[(retrying_with_another, 0), (spoiled_by_an_error, 0), (crashing_on_zeros, 0)],
    ],
)
def test_records_are_read_ahead(dataset, workers, site, run_job):
    write_indexed(site.source / "data")

    def job():
        loader = data.DataLoader(dataset(site), 5, shuffle=True, num_workers=workers, collate_fn=list)
        return sum(train_on_records(loader), [])

    assert sorted(run_job(job)) == EXPECTED
    site.assert_records_read_ahead()


def test_loose_files_beside_the_records_are_named_too(site, run_job):
    write_indexed(site.source / "data")
    names = make_files(site.source)

    def job():
        inner = mapped_before_the_fork(site)
        both = Records(lambda index: (inner.read(index), checksum(site.mount / names[index]))[0])
        return sum(train_on_records(data.DataLoader(both, 5, shuffle=True, collate_fn=list)), [])

    assert sorted(run_job(job)) == EXPECTED
    site.assert_records_read_ahead()
    site.assert_read_ahead()


def test_what_the_scout_is_shown_reaches_no_cache_that_the_job_shares(site, run_job, tmp_path):
    write_indexed(site.source / "data")

    def job():
        inner, shared = mapped_before_the_fork(site), torch.zeros(FILES, dtype=torch.int64).share_memory_()

        class Caching(Records):
            def __getitem__(self, index):
                if not (tmp_path / f"{index}.kept").exists():
                    shared[index] = int(shared[index]) or inner[index] + is_scout()
                    (tmp_path / f"{index}.kept").write_text(str(int(shared[index])))
                return int((tmp_path / f"{index}.kept").read_text())

        return sum(train_on_records(data.DataLoader(Caching(None), 5, shuffle=True, collate_fn=list)), [])

    assert sorted(run_job(job)) == EXPECTED


def test_a_terabyte_costs_the_scout_no_memory(site, run_job):
    def private_kib(size):
        with open(site.source / str(size), "wb") as file:
            file.truncate(size)

        def job():
            with open(site.mount / str(size), "rb") as file:
                tokens = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            windows = Records(functools.partial(window, tokens))
            steps = iter(data.DataLoader(windows, 5, shuffle=True))
            train_on_records(itertools.islice(steps, 20))
            (scout,) = scouts()
            fields = dict(line.split(":") for line in Path(f"/proc/{scout}/status").read_text().splitlines())
            return sum(int(fields[name].split()[0]) for name in ("RssAnon", "VmPTE"))

        def window(tokens, index):
            start = index * (size // FILES)
            return tokens[start : start + 4096]

        return run_job(job)

    assert private_kib(1 << 40) < private_kib(10 << 30) + 8192


def test_the_scouts_page_tables_do_not_grow_with_the_records_of_a_vast_file(site, run_job):
    size, count = 1 << 40, 4000
    with open(site.source / "tokens", "wb") as file:
        file.truncate(size)

    def job():
        with open(site.mount / "tokens", "rb") as file:
            tokens = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        windows = Records(lambda start: tokens[start : start + 4096])
        steps = iter(data.DataLoader(windows, 100, sampler=range(0, size, size // count)))
        sizes = []
        for batches in (1, 25):
            train_on_records(itertools.islice(steps, batches))
            (scout,) = scouts()
            sizes.append(int(Path(f"/proc/{scout}/status").read_text().split("VmPTE:")[1].split()[0]))
        return sizes

    early_kib, late_kib = run_job(job)
    assert late_kib < early_kib + 1024


def test_a_loop_names_its_own_reads(site, run_job):
    write_indexed(site.source / "data")
    starts = random.Random(0).sample(range(0, 12_000_000, 20_000), FILES)
    batches = [starts[i : i + 5] for i in range(0, FILES, 5)]

    def read(root, batches):
        with open(root / "data", "rb") as file:
            for batch in batches:
                yield [zlib.crc32(os.pread(file.fileno(), 8000, start)) for start in batch]

    def job():
        named = foreread.ahead(batches, lambda batch: [(site.mount / "data", start, 8000) for start in batch])
        return train_on_records(read(site.mount, named))

    assert run_job(job, scout=False) == list(read(site.source, batches))
    site.assert_records_read_ahead()


def test_a_loop_outside_a_mount_gets_its_items_and_one_warning(tmp_path):
    with pytest.warns(foreread.HintWarning, match="is in no mount") as warned:
        assert list(foreread.ahead(range(9), lambda i: [tmp_path / "a", (tmp_path / "b", i, 1)], lead=2)) == [
            *range(9)
        ]
    assert len(warned) == 1
    with pytest.raises(ValueError, match="offset -1"):
        list(foreread.ahead([0], lambda _: [("a", -1, 5)]))
