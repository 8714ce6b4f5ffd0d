"""The scout under real readers and frameworks. `python/tests/run --libraries` installs them and runs this."""

import functools
import importlib
import io
import json
import os
import subprocess
import sys
import wave

import numpy
import pytest
from PIL import Image
from support import BINARY, FILES, Files, make_files, train, train_on_records
from torch.utils import data

NOISE = numpy.random.default_rng(0).integers(0, 256, (90, 90, 3), "u1")


def picture(file):
    Image.fromarray(NOISE).save(file, "PNG")


def sound(file):
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, 8000, 0, "NONE", ""))
        out.writeframes(NOISE.tobytes())


def video(file):
    av = importlib.import_module("av")
    with av.open(file, "w", "avi") as out:
        stream = out.add_stream("mpeg4", 10, width=90, height=90)
        for shift in range(3):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(numpy.roll(NOISE, 31 * shift, 0))))
        out.mux(stream.encode())


def hdf5(file):
    with importlib.import_module("h5py").File(file, "w") as out:
        out["x"] = NOISE


def tensors(file):
    file.write(importlib.import_module("safetensors.numpy").save({"x": NOISE}))


READERS = {
    "cv2": (picture, lambda cv2, path: cv2.imread(path).sum()),
    "torchvision.io": (picture, lambda io, path: int(io.decode_image(path).sum())),
    "soundfile": (sound, lambda soundfile, path: soundfile.read(path)[0].sum()),
    "torchaudio": (sound, lambda torchaudio, path: float(torchaudio.load(path)[0].sum())),
    "av": (video, lambda av, path: len(list(av.open(path).decode(video=0)))),
    "decord": (video, lambda decord, path: len(decord.VideoReader(path, num_threads=1))),
    "h5py": (hdf5, lambda h5py, path: h5py.File(path)["x"][:].sum()),
    "safetensors.numpy": (tensors, lambda safetensors, path: safetensors.load_file(path)["x"].sum()),
}


@pytest.mark.parametrize("name", READERS)
def test_a_reader_in_c_is_seen(name, site, run_job):
    write, read = READERS[name]
    module, content = importlib.import_module(name), io.BytesIO()
    write(content)
    names = make_files(site.source, pattern="{group}/{number}.bin", content=content.getvalue())
    dataset = Files(site.mount, names, lambda path: read(module, path))
    batches = run_job(lambda: train(data.DataLoader(dataset, 10, shuffle=True, collate_fn=list)))
    assert sum(batches, []) == [read(module, str(site.source / names[0]))] * FILES
    site.assert_read_ahead()


RECORDS = numpy.random.default_rng(1).integers(0, 256, (FILES, 24_000), "u1")


def in_lmdb(lmdb, source, mount):
    """It keeps one transaction, which a page of zeros spoils."""
    with lmdb.open(str(source / "db"), map_size=1 << 28) as env, env.begin(write=True) as change:
        for index, record in enumerate(RECORDS):
            change.put(b"%0100d" % index, record.tobytes())
    view = functools.cache(lambda: lmdb.open(str(mount / "db"), readonly=True, lock=False).begin())
    return lambda index: view().get(b"%0100d" % index)


def in_hdf5(h5py, source, mount):
    with h5py.File(source / "data.h5", "w") as file:
        file.create_dataset("x", data=RECORDS, chunks=(1, RECORDS.shape[1]))

    def read(index):
        with h5py.File(mount / "data.h5") as file:
            return file["x"][index].tobytes()

    return read


def in_arrow(datasets, source, mount):
    rows = datasets.Dataset.from_dict({"x": [record.tobytes() for record in RECORDS]})
    rows.save_to_disk(source / "rows", num_shards=3)
    rows = datasets.load_from_disk(mount / "rows")
    return lambda index: rows[index]["x"]


@pytest.mark.parametrize("memory", ["4MiB"])
@pytest.mark.parametrize(("name", "make"), [("lmdb", in_lmdb), ("h5py", in_hdf5), ("datasets", in_arrow)])
def test_records_are_found_with_no_knowledge_of_the_format(name, make, site, run_job):
    def job():
        read = make(importlib.import_module(name), site.source, site.mount)
        dataset = Files("", map(str, range(FILES)), lambda index: read(int(index)))
        return sum(train_on_records(data.DataLoader(dataset, 5, shuffle=True, collate_fn=list)), [])

    assert sorted(run_job(job)) == sorted(record.tobytes() for record in RECORDS)
    site.assert_records_read_ahead()


def test_zarr_reads_its_chunks_in_threads(site, run_job):
    def job():
        zarr = importlib.import_module("zarr")
        zarr.create_array(site.source / "a.zarr", data=RECORDS, chunks=(1, RECORDS.shape[1]))
        array = zarr.open_array(site.mount / "a.zarr", mode="r")
        dataset = Files("", map(str, range(FILES)), lambda index: int(array[int(index)].sum()))
        return sum(train(data.DataLoader(dataset, 10, shuffle=True, num_workers=2, collate_fn=list)), [])

    assert sorted(run_job(job)) == sorted(RECORDS.sum(1).tolist())
    site.assert_read_ahead()


PREAMBLE = """
import json, os, sys, time, torch, support
from torch.utils.data import DataLoader, DistributedSampler
root, out, *names = sys.argv[1:]
files, seen = support.Files(root, names), []

def step(batch):
    if not seen:
        support.let_scouts_finish()
    time.sleep(0.02)
    seen.extend(batch.tolist())
"""
SAVE = """
with open(f"{out}/rank{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        step(batch)
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(files, 5, num_workers=1, %s)

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet).fit(Model())
"""
RANKS = {
    "torchrun": """
torch.distributed.init_process_group("gloo")
for batch in DataLoader(files, 5, sampler=DistributedSampler(files, seed=99), num_workers=1):
    step(batch)
    torch.distributed.barrier()
""",
    "accelerate": """
import accelerate
for batch in accelerate.Accelerator(cpu=True).prepare(DataLoader(files, 5, shuffle=True)):
    step(batch)
""",
    "lightning": LIGHTNING % "shuffle=True",
    "lightning, hinted": "import foreread\n"
    + LIGHTNING % "sampler=foreread.hinted(DistributedSampler(files), files)",
}


@pytest.mark.parametrize("name", RANKS)
def test_two_ranks_see_all_the_data_and_are_read_ahead(name, site, tmp_path):
    names = make_files(site.source)
    (tmp_path / "job.py").write_text(PREAMBLE + RANKS[name] + SAVE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    path = os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])
    subprocess.run(
        [BINARY, "run", site.mount, "--", *torchrun, tmp_path / "job.py", site.mount, tmp_path, *names],
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )
    seen = [value for rank in (0, 1) for value in json.loads((tmp_path / f"rank{rank}.json").read_text())]
    assert sorted(seen) == sorted(Files(site.source, names))
    site.assert_read_ahead()
