"""Writes random samples with a library's own writer: `python -m measure.writers FORMAT ROOT N`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

from .data import MIB, PHOTO_BYTES

VOCABULARY = 50_000
# A quarter of the libraries' default, so that a tenth of a small dataset still holds several shards.
SHARD_BYTES = 16 * MIB
FRAMES_IN_AN_EPISODE = 1000

rng = numpy.random.default_rng(0)


def documents(count: int) -> Iterator[Any]:
    for length in rng.lognormal(6.7, 0.7, count).clip(64, 4096):
        yield rng.integers(VOCABULARY, size=int(length), dtype=numpy.uint16)


def photos(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        yield {"image": rng.bytes(int(PHOTO_BYTES * rng.uniform(0.4, 1.6))), "label": number % 1000}


def arrow(root: Path, count: int) -> None:
    import datasets

    ids = list(documents(count))
    columns = {
        "input_ids": [each.astype(numpy.int32) for each in ids],
        "attention_mask": [numpy.ones(len(each), numpy.int8) for each in ids],
        "labels": [each.astype(numpy.int64) for each in ids],
    }
    datasets.Dataset.from_dict(columns).save_to_disk(root)


def megatron(root: Path, count: int) -> None:
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{root}/text.bin", numpy.uint16)
    for document in documents(count):
        builder.add_document(document, [len(document)])
    builder.finalize(f"{root}/text.idx")


def litdata(root: Path, count: int) -> None:
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(root), chunk_bytes=SHARD_BYTES)
    for number, photo in enumerate(photos(count)):
        writer[number] = photo
    writer.done()
    writer.merge()


def mds(root: Path, count: int) -> None:
    from streaming import MDSWriter

    with MDSWriter(
        out=str(root), columns={"image": "bytes", "label": "int"}, size_limit=SHARD_BYTES
    ) as writer:
        for photo in photos(count):
            writer.write(photo)


def lerobot(root: Path, count: int) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    joints = {"dtype": "float32", "shape": (6,), "names": None}
    camera = {"dtype": "video", "shape": (96, 128, 3), "names": ["height", "width", "channels"]}
    cameras = ("observation.images.top", "observation.images.wrist")
    features = {"action": joints} | {name: dict(camera) for name in cameras}
    root.rmdir()
    # The encoder drops the frames that its queue has no room for.
    encoding = {"vcodec": "h264", "streaming_encoding": True, "encoder_queue_maxsize": FRAMES_IN_AN_EPISODE}
    dataset = LeRobotDataset.create("bench/noise", 30, features, root, **encoding)
    for number in range(1, count + 1):
        frames = {name: rng.integers(256, size=camera["shape"], dtype=numpy.uint8) for name in cameras}
        dataset.add_frame(frames | {"action": rng.random(6, numpy.float32), "task": "move"})
        if number % FRAMES_IN_AN_EPISODE == 0 or number == count:
            dataset.save_episode()
    dataset.finalize()


if __name__ == "__main__":
    name, root, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    writers = (arrow, megatron, litdata, mds, lerobot)
    {writer.__name__: writer for writer in writers}[name](root, count)
