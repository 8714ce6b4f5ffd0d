"""Shuffles by Python, numpy and pandas."""

import random
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from . import data
from .common import EPOCHS, WORKERS, Samples, consume, in_batches, job, loader, read, train


@job(data.flat)
def python_threads(root):
    random.seed(42)
    paths = sorted(glob(f"{root}/images/*.jpg"))
    with ThreadPoolExecutor(WORKERS) as pool:
        for _ in range(EPOCHS):
            random.shuffle(paths)
            consume(list(pool.map(read, batch)) for batch in in_batches(paths))


@job(data.flat)
def numpy_random_state(root):
    import numpy

    numpy.random.seed(0)
    paths = glob(f"{root}/images/*.jpg")
    for _ in range(EPOCHS):
        consume(in_batches(read(paths[i]) for i in numpy.random.permutation(len(paths))))


@job(data.flat)
def numpy_default_rng(root):
    import numpy

    paths = sorted(glob(f"{root}/images/*.jpg"))
    for epoch in range(EPOCHS):
        consume(in_batches(map(read, numpy.random.default_rng(100 + epoch).permutation(paths))))


@job(data.flat)
def pandas_sample(root):
    import pandas

    rows = pandas.read_csv(root / "train.csv").sample(frac=1, random_state=42)
    train(loader(Samples([root / "images" / name for name in rows.file])))
