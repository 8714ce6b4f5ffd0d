"""Datasets whose samples are records inside large files: how each is written, and how a job reads it.

A format's library is imported where it is used, so that a job pays only for its own.
"""

import io
import random
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

from .data import kept

RECORD_BYTES = 40_000
# 2,048 tokens of 16 bits.
CONTEXT_BYTES = 4096
ARROW_FILES = 4
FRAMES_IN_VIDEO = 250
FRAMES_A_SECOND = 25
FRAME_SHAPE = (120, 160, 3)


def _signed(index: int, body: bytes) -> bytes:
    return zlib.crc32(body, index).to_bytes(4) + body


def _records(count: int, size: int, varies: bool) -> Iterator[bytes]:
    rng = random.Random(count)
    for index in range(count):
        length = int(size * rng.uniform(0.5, 1.5)) if varies else size
        yield _signed(index, rng.randbytes(length - 4))


class Format:
    """A map-style dataset. As in `jobs`, a sample is the seconds that it took to read."""

    @staticmethod
    def write(root: Path, count: int) -> None:
        raise NotImplementedError

    def open(self) -> Any:
        raise NotImplementedError

    def read(self, index: int) -> bytes:
        raise NotImplementedError

    @classmethod
    def layout(cls, count: int) -> Path:
        return kept(f"{cls.__name__.lower()}-{count}", lambda root: cls.write(root, count))

    def __init__(self, root: Path, count: int) -> None:
        self.root, self.count = root, count
        self._opened: Any = None

    @property
    def opened(self) -> Any:
        """Each worker opens the files for itself, as most of these libraries demand."""
        if self._opened is None:
            self._opened = self.open()
        return self._opened

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[float, int]:
        start = time.perf_counter()
        record = self.read(index)
        waited = time.perf_counter() - start
        self.verify(index, record)
        return waited, 0

    def verify(self, index: int, record: bytes) -> None:
        if record != _signed(index, record[4:]):
            raise ValueError(f"wrong bytes read for record {index} in {self.root}")


class Tokens(Format):
    @staticmethod
    def write(root: Path, count: int) -> None:
        with open(root / "tokens.bin", "wb") as file:
            file.writelines(_records(count, CONTEXT_BYTES, varies=False))

    def open(self) -> Any:
        return numpy.memmap(self.root / "tokens.bin", numpy.uint16, "r").reshape(self.count, -1)

    def read(self, index: int) -> bytes:
        return bytes(self.opened[index].tobytes())


class Arrow(Format):
    @staticmethod
    def write(root: Path, count: int) -> None:
        import datasets

        datasets.disable_progress_bars()
        rows = datasets.Dataset.from_dict({"image": list(_records(count, RECORD_BYTES, varies=True))})
        rows.save_to_disk(root, num_shards=ARROW_FILES)

    def __init__(self, root: Path, count: int) -> None:
        import datasets

        super().__init__(root, count)
        # Its users load it before the workers start.
        self._opened = datasets.load_from_disk(str(root))

    def read(self, index: int) -> bytes:
        return bytes(self.opened[index]["image"])


class Lmdb(Format):
    @staticmethod
    def write(root: Path, count: int) -> None:
        import lmdb

        with lmdb.open(str(root), map_size=4 * count * RECORD_BYTES) as database:
            with database.begin(write=True) as transaction:
                for index, record in enumerate(_records(count, RECORD_BYTES, varies=True)):
                    transaction.put(index.to_bytes(4), record)

    def open(self) -> Any:
        import lmdb

        return lmdb.open(str(self.root), readonly=True, lock=False, readahead=False)

    def read(self, index: int) -> bytes:
        with self.opened.begin() as transaction:
            return bytes(transaction.get(index.to_bytes(4)))


class Hdf5(Format):
    @staticmethod
    def write(root: Path, count: int) -> None:
        import h5py

        with h5py.File(root / "images.h5", "w") as file:
            rows = file.create_dataset("images", (count, RECORD_BYTES), "u1", chunks=(1, RECORD_BYTES))
            for index, record in enumerate(_records(count, RECORD_BYTES, varies=False)):
                rows[index] = numpy.frombuffer(record, "u1")

    def open(self) -> Any:
        import h5py

        return h5py.File(self.root / "images.h5", "r")["images"]

    def read(self, index: int) -> bytes:
        return bytes(self.opened[index].tobytes())


class Zip(Format):
    @staticmethod
    def write(root: Path, count: int) -> None:
        with zipfile.ZipFile(root / "images.zip", "w") as archive:
            for index, record in enumerate(_records(count, RECORD_BYTES, varies=True)):
                archive.writestr(f"{index}.jpg", record)

    def open(self) -> Any:
        return zipfile.ZipFile(self.root / "images.zip")

    def read(self, index: int) -> bytes:
        return bytes(self.opened.read(f"{index}.jpg"))


class Frames(Format):
    """A sample opens a video, seeks, and decodes one frame."""

    @staticmethod
    def write(root: Path, count: int) -> None:
        import av

        rng, video = numpy.random.default_rng(count), io.BytesIO()
        with av.open(video, "w", format="mp4") as container:
            # Robotics datasets make every second frame a key frame, so that seeking is cheap.
            stream = container.add_stream("mpeg4", FRAMES_A_SECOND, options={"g": "2", "qmax": "2"})
            stream.height, stream.width, _ = FRAME_SHAPE
            for _ in range(FRAMES_IN_VIDEO):
                noise = rng.integers(0, 256, FRAME_SHAPE, numpy.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(noise, "rgb24")))
            container.mux(stream.encode())
        for number in range(count // FRAMES_IN_VIDEO):
            (root / f"episode{number:04}.mp4").write_bytes(video.getvalue())

    def __init__(self, root: Path, count: int) -> None:
        import av

        super().__init__(root, count)
        self.open_video = av.open

    def read(self, index: int) -> bytes:
        number, frame = divmod(index, FRAMES_IN_VIDEO)
        with self.open_video(f"{self.root}/episode{number:04}.mp4") as container:
            (stream,) = container.streams.video
            container.seek(int(frame / FRAMES_A_SECOND / stream.time_base), stream=stream)
            decoded = next(container.decode(stream))
        return b"" if decoded.is_corrupt else bytes(decoded.planes[0])

    def verify(self, index: int, record: bytes) -> None:
        if not record:
            raise ValueError(f"frame {index} in {self.root} is corrupt")
