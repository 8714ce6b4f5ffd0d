"""A real mount whose budgets hold a fifth of its files, and jobs to run on it."""

import json
import multiprocessing
import pickle
import subprocess
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import BINARY, FILES, mounted
from torch.utils.data import dataloader

from foreread._scout import loaders, native


@dataclass
class Site:
    source: Path
    mount: Path

    def status(self):
        return json.loads(subprocess.check_output([BINARY, "status", self.mount, "--json"]))

    def sentences(self):
        return "\n".join(stream["sentence"] for stream in self.status()["streams"])

    def assert_foreseen(self, share):
        """A late open was foreseen too, on a busy machine."""
        status = self.status()
        totals = status["totals"]
        assert totals["hits"] + totals["late"] > share * totals["opens"] > 0, (totals, status["streams"])

    def assert_read_ahead(self, share=0.8):
        self.assert_foreseen(share)
        assert "order from the scout" in self.sentences()

    def assert_records_read_ahead(self):
        status = self.status()
        assert "order from the scout" in self.sentences()
        usage = max(status["usage"]["streams"], key=lambda stream: stream["opens"])
        assert usage["hits"] > 0.7 * usage["opens"] > 0.5 * FILES, (usage, status["streams"])


@pytest.fixture(scope="session", autouse=True)
def library(tmp_path_factory):
    """The scout's modules come from this tree, and its library from the binary."""
    work = tmp_path_factory.mktemp("library")
    (work / "source").mkdir()
    native.LIBRARY = str(work / "libscout.so")
    copy = ["sh", "-c", 'cp "${PYTHONPATH%%:*}"/*/libscout.so "$0"', native.LIBRARY]
    mount = [work / "source", work / "mount", "--cache-dir", work / "cache"]
    subprocess.run([BINARY, "run", *mount, "--", *copy], check=True, timeout=60)
    return native.LIBRARY


@pytest.fixture
def memory():
    return "2MiB"


@pytest.fixture
def site(memory, tmp_path, monkeypatch):
    site = Site(tmp_path / "source", tmp_path / "a mount")
    monkeypatch.setenv("FOREREAD_SCOUT", str(site.mount))
    site.source.mkdir()
    with mounted(site.source, site.mount, tmp_path / "cache", "--cache-size", "2MiB", "--memory", memory):
        yield site


@pytest.fixture
def run_job():
    """Runs a function in a fork, which spares importing PyTorch again, and returns its result."""

    def run(job, scout=True):
        def main():
            if scout:
                loaders.attach(dataloader)
            try:
                outcome = job(), None
            except BaseException:
                outcome = None, traceback.format_exc()
            # `send` would leave each tensor to be fetched from this process, which is about to end.
            outlet.send_bytes(pickle.dumps(outcome))

        context = multiprocessing.get_context("fork")
        results, outlet = context.Pipe(duplex=False)
        process = context.Process(target=main)
        process.start()
        outlet.close()
        try:
            result, failure = pickle.loads(results.recv_bytes())
            process.join(20)
        finally:
            process.kill()
        assert not failure, failure
        return result

    return run
