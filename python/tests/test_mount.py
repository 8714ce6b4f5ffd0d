"""A real DataLoader with forked workers, and a stock gRPC client, on a real mount."""

import json
import random
import subprocess
import time
from pathlib import Path

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from support import BINARY, mounted
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision.datasets import ImageFolder

import foreread
from foreread import _sidecar

FILES, FILE_BYTES = 1500, 20_000


def content(name):
    return random.Random(name).randbytes(FILE_BYTES)


@pytest.fixture
def mount(tmp_path):
    source, point = tmp_path / "source", tmp_path / "mount"
    for number in range(FILES):
        file = source / f"class{number % 5}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content(file.name))
    budgets = ["--cache-size", f"{FILES * FILE_BYTES // 10}B", "--memory", "4MiB"]
    with mounted(source, point, tmp_path / "cache", *budgets):
        yield point


def check(path):
    return Path(path).read_bytes() == content(Path(path).name)


@pytest.mark.filterwarnings("error::foreread.HintWarning")
@pytest.mark.parametrize("evident", [True, False], ids=["with the list", "indices alone"])
def test_a_weighted_sampler_is_fetched_ahead(mount, evident, monkeypatch):
    monkeypatch.setattr(_sidecar, "PATIENCE_SECONDS", 60)
    torch.manual_seed(0)
    dataset = ImageFolder(mount, loader=check)
    sampler = WeightedRandomSampler([1 + label for label in dataset.targets], FILES)
    sampler = (
        foreread.hinted(sampler, dataset) if evident else foreread.hinted(sampler, range(FILES), path=mount)
    )
    for _ in range(2):
        for intact, _ in DataLoader(dataset, 10, sampler=sampler, num_workers=2):
            assert intact.all()
            time.sleep(0.02)
    status = json.loads(subprocess.check_output([BINARY, "status", mount, "--json"]))
    totals = status["totals"]
    # The two budgets hold a quarter of the files. A late open was foreseen too, on a busy machine.
    assert totals["opens"] == 2 * FILES
    assert totals["hits"] + totals["late"] > 0.75 * totals["opens"], status["streams"]


def test_a_stock_grpc_client_finds_the_api(mount, tmp_path):
    # tonic refuses the socket's path as an authority.
    options = [("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix://{tmp_path}/cache/control.sock", options) as channel:
        assert "foreread.v1.Control" in ProtoReflectionDescriptorDatabase(channel).get_services()
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert health.status == health_pb2.HealthCheckResponse.SERVING
