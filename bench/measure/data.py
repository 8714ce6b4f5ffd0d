"""Generated datasets, made on first use and kept. Each image is a JPEG that carries its own checksum."""

import io
import json
import os
import random
import shutil
import subprocess
import wave
import zlib
from collections.abc import Callable
from pathlib import Path

from PIL import Image

HOME = Path(os.environ.get("BENCH_HOME", f"/var/tmp/foreread-bench-{os.getuid()}")).resolve()
MIB = 1 << 20
PHOTO_BYTES = 110_000
THUMBNAIL_BYTES = 2500
RETINANET_BYTES = 322_957
FILES_IN_DIRECTORY = 1000
TENSOR_BYTES = 8 * MIB
COMMENT = b"\xff\xfe"
MAX_COMMENT_BYTES = 60_000


def kept(name: str, make: Callable[[Path], None]) -> Path:
    root = HOME / "data" / name
    if not root.exists():
        print(f"(making {root})", flush=True)
        partial = root.with_name(name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(root)
        os.sync()
    return root


def _checksum(name: str, body: bytes | memoryview) -> bytes:
    return zlib.crc32(body, zlib.crc32(name.encode())).to_bytes(4)


def verify(path: str, content: bytes) -> None:
    if content[6:10] != _checksum(os.path.basename(path), memoryview(content)[10:]):
        raise ValueError(f"wrong bytes read from {path}")


def _write_photos(count: int, folder: Callable[[int], Path], mean_bytes: int = PHOTO_BYTES) -> list[Path]:
    """Pads one small picture with comments. Names are random, so no two orders of them agree."""
    rng, picture = random.Random(count), io.BytesIO()
    Image.linear_gradient("L").resize((64, 64)).convert("RGB").save(picture, "JPEG")
    paths = [folder(at) / f"{name:08x}.jpg" for at, name in enumerate(rng.sample(range(1 << 32), count))]
    for path in paths:
        body, padding = b"", int(mean_bytes * rng.uniform(0.4, 1.6)) - picture.tell()
        while (size := min(padding, MAX_COMMENT_BYTES)) > 0:
            body += COMMENT + (size + 2).to_bytes(2) + rng.randbytes(size)
            padding -= size
        body += picture.getvalue()[2:]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\xff\xd8" + COMMENT + (6).to_bytes(2) + _checksum(path.name, body) + body)
    return paths


def classes(count: int) -> Path:
    def make(root: Path) -> None:
        _write_photos(count, lambda at: root / f"class{at % max(2, count // FILES_IN_DIRECTORY):04}")

    return kept(f"classes-{count}", make)


def thumbnails(count: int) -> Path:
    """Laid out as `classes`, and so small that copying them costs next to nothing."""

    def make(root: Path) -> None:
        _write_photos(count, lambda at: root / f"class{at // FILES_IN_DIRECTORY:04}", THUMBNAIL_BYTES)

    return kept(f"thumbnails-{count}", make)


def nested(count: int) -> Path:
    """Each file lies four directories down."""

    def make(root: Path) -> None:
        _write_photos(count, lambda at: root / f"datasets/photos/train/class{at % 4}")

    return kept(f"nested-{count}", make)


def captioned(count: int) -> Path:
    def make(root: Path) -> None:
        rows = [f'{path.name},"a photo, plain"\n' for path in _write_photos(count, lambda _: root)]
        (root / "metadata.csv").write_text("file_name,text\n" + "".join(rows))

    return kept(f"captioned-{count}", make)


def detection(count: int) -> Path:
    def make(root: Path) -> None:
        (root / "labels/train").mkdir(parents=True)
        for path in _write_photos(count, lambda _: root / "images/train"):
            (root / "labels/train" / f"{path.stem}.txt").write_text("0 0.5 0.5 0.4 0.4\n")

    return kept(f"detection-{count}", make)


def varied_detection(count: int) -> Path:
    """As `detection`, but no two pictures are alike, so that a batch shows which files it was made of."""

    def make(root: Path) -> None:
        rng = random.Random(count)
        for folder in ("images/train", "labels/train"):
            (root / folder).mkdir(parents=True)
        for number in range(count):
            picture = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3)).resize((64, 64))
            padding = rng.randbytes(rng.randrange(MAX_COMMENT_BYTES // 2, MAX_COMMENT_BYTES))
            picture.save(root / f"images/train/{number}.jpg", comment=padding)
            (root / f"labels/train/{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")

    return kept(f"varied-detection-{count}", make)


def retinanet(count: int) -> Path:
    """The files of MLPerf Storage's workload. DLIO reads them, and does not decode them."""

    def make(root: Path) -> None:
        rng = random.Random(count)
        (root / "train").mkdir()
        (root / "valid").mkdir()
        for number in range(count):
            (root / f"train/img_{number:06}_of_{count}.jpeg").write_bytes(rng.randbytes(RETINANET_BYTES))

    return kept(f"retinanet-{count}", make)


def written_by_library(python: str, format_name: str, count: int) -> Path:
    """`python` has the library, and `writers.py` names the formats."""

    def make(root: Path) -> None:
        subprocess.run([python, "-m", "measure.writers", format_name, root, str(count)], check=True)

    return kept(f"{format_name}-{count}", make)


def concept(count: int) -> Path:
    """Images with captions beside them, in sd-scripts' layout."""

    def make(root: Path) -> None:
        for path in _write_photos(count, lambda _: root / "1_photo"):
            path.with_suffix(".txt").write_text("a plain photo")

    return kept(f"concept-{count}", make)


def speech(count: int) -> Path:
    """Noise of 1 to 5 s at 16 kHz, in a directory for each of 50 speakers."""

    def make(root: Path) -> None:
        rng = random.Random(count)
        durations = {f"speaker{at % 50}/{at}.wav": round(rng.uniform(1, 5), 2) for at in range(count)}
        for name, seconds in durations.items():
            (root / name).parent.mkdir(exist_ok=True)
            with wave.open(str(root / name), "wb") as file:
                file.setparams((1, 2, 16_000, 0, "NONE", ""))
                file.writeframes(rng.randbytes(2 * int(16_000 * seconds)))
        (root / "durations.json").write_text(json.dumps(durations))

    return kept(f"speech-{count}", make)


def weights(size: int) -> Path:
    """A directory with one `model.safetensors`, of tensors of `TENSOR_BYTES` each."""

    def make(root: Path) -> None:
        spans = [[start, start + TENSOR_BYTES] for start in range(0, size, TENSOR_BYTES)]
        tensor = {"dtype": "U8", "shape": [TENSOR_BYTES]}
        header = json.dumps({f"t{at:04}": tensor | {"data_offsets": span} for at, span in enumerate(spans)})
        rng = random.Random(size)
        with open(root / "model.safetensors", "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header.encode())
            file.writelines(rng.randbytes(TENSOR_BYTES) for _ in spans)

    return kept(f"weights-{size // MIB}", make)


def crowd(counts: tuple[int, int, int]) -> dict[int, Path]:
    """A root with each of three rising counts of tiny files, named as ImageNet's. Each lies in the next."""
    roots = dict(zip(counts, ("part/part", "part", "."), strict=True))

    def make(root: Path) -> None:
        for at in range(counts[-1]):
            name = f"n{at // FILES_IN_DIRECTORY:08}"
            if at % FILES_IN_DIRECTORY == 0:
                folder = root / next(part for count, part in roots.items() if at < count) / name
                folder.mkdir(parents=True)
            with open(f"{folder}/{name}_{at * 7919 % 100_003}.JPEG", "wb", buffering=0) as file:
                # The outermost files are only ever listed or opened, and so need take no blocks.
                file.write(name.encode() if at < counts[1] else b"")

    top = kept(f"crowd-{counts[-1]}", make)
    return {count: top / part for count, part in roots.items()}


def files(root: Path) -> list[str]:
    return sorted(f"{folder}/{name}" for folder, _, names in os.walk(root) for name in names)


def size(root: Path) -> int:
    return sum(map(os.path.getsize, files(root)))


def read_all(root: Path) -> None:
    """Brings the files into RAM."""
    for path in files(root):
        Path(path).read_bytes()


def drop_pages(root: Path) -> None:
    """Takes the files out of the page cache."""
    for path in filter(os.path.isfile, files(root)):
        with open(path, "rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
