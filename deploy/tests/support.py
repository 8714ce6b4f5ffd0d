"""Paths, commands and waiting, for all the tests. `run` gives them namespaces of their own."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import yaml

DEPLOY = Path(__file__).resolve().parents[1]
ROOT = DEPLOY.parent
WORK = Path(os.environ["WORK"])
# A copy, which any user may run and no build replaces.
BINARY = WORK / "bin/foreread"
FILES, FILE_BYTES = 1000, 20_000
SAMPLE = "class0/0.jpg"


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert not (check and done.returncode), f"{command}\n{done.stdout}{done.stderr}"
    return done


def eventually(condition, seconds=90, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)
    return result


def content(name):
    return random.Random(Path(name).name).randbytes(FILE_BYTES // 2).hex()


def status(point):
    return json.loads(run(BINARY, "status", point, "--json").stdout)


def is_mounted(point):
    """True for a dead mount too."""
    return run("findmnt", "--mountpoint", point, check=False).returncode == 0


def manifests(name):
    return list(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))
