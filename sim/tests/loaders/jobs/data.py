"""Small datasets in the layouts that the loaders expect, with the litter that a NAS collects."""

import csv
import io
import json
import random
import tarfile

from PIL import Image

FILES = 1200
VALIDATION_FILES = 120
YOLO_FILES = 1000
CLASSES = 10
SHARDS = 200


def jpeg(rng):
    """Quick to decode, yet 50 kB: the rest is a comment."""
    size, colour = (rng.randrange(48, 96), rng.randrange(48, 96)), tuple(rng.randbytes(3))
    out = io.BytesIO()
    Image.new("RGB", size, colour).save(out, "JPEG", comment=b" " * 49_000)
    return out.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def classes(root):
    rng = random.Random(1)
    for split, count in (("train", FILES), ("val", VALIDATION_FILES)):
        for i in range(count):
            extension = "JPG" if i % 97 == 0 else "jpg"
            write(root / split / f"class{i % CLASSES}" / f"{i}.{extension}", jpeg(rng))
    for litter in (".DS_Store", "class3/.DS_Store", "class4/Thumbs.db"):
        write(root / "train" / litter, b"litter")
    write(root / "train/class5/@eaDir/5.jpg/SYNOPHOTO_THUMB_M.jpg", jpeg(rng))


def flat(root):
    """One directory of images, with masks, a table and COCO annotations."""
    rng = random.Random(2)
    numbers = rng.sample(range(FILES), FILES)
    for i in numbers:
        write(root / f"images/{i}.jpg", jpeg(rng))
        write(root / f"masks/{i}.png", bytes(2000))
    with open(root / "train.csv", "w", newline="", encoding="utf-8-sig") as file:
        rows = [(f"a photo,\nnumber {i % 7}", f"{i}.jpg") for i in numbers]
        csv.writer(file).writerows([("caption", "file"), *rows])
    images = [{"id": i, "file_name": f"{i}.jpg"} for i in numbers]
    annotations = [{"id": i, "image_id": i, "category_id": 1} for i in numbers]
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
    (root / "instances.json").write_text(json.dumps(coco))


def yolo(root, bad_labels=()):
    rng = random.Random(3)
    for split, count in (("train", YOLO_FILES), ("val", VALIDATION_FILES // 2)):
        for i in range(count):
            write(root / f"images/{split}/{i}.jpg", jpeg(rng))
            width = 7.5 if split == "train" and i in bad_labels else 0.5
            write(root / f"labels/{split}/{i}.txt", f"{i % 2} 0.5 0.5 {width} 0.5\n".encode())


def yolo_with_bad_labels(root):
    yolo(root, bad_labels=(17, 404, 911))


def shards(root):
    rng = random.Random(4)
    for shard in range(SHARDS):
        with tarfile.open(root / f"{shard:04}.tar", "w") as tar:
            for i in range(8):
                member, content = tarfile.TarInfo(f"{shard}-{i}.jpg"), jpeg(rng)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
