"""Each way to install, outside the checkout. The builds share the dependencies of the binary under test."""

import os
import sys
from pathlib import Path

import pytest
from support import ROOT, run

pytestmark = pytest.mark.timeout(2400)

PROFILE = "dev" if Path(os.environ["FOREREAD"]).parent.name == "debug" else "release"
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")


def check_demo(binary, work):
    output = run(binary, "demo", cwd=work, env={"PATH": "/usr/bin", "HOME": str(work)}).stdout
    print(output)
    assert "foreread" in output


def test_the_wheel(work):
    maturin = [Path(sys.executable).with_name("maturin"), "build", f"--profile={PROFILE}"]
    run(*maturin, "--out", work, "--target-dir", TARGET, cwd=ROOT)
    [wheel] = work.glob("foreread-*-py3-none-manylinux*.whl")
    run(sys.executable, "-m", "venv", work / "env")
    run(work / "env/bin/pip", "install", "--no-index", wheel)
    check_demo(work / "env/bin/foreread", work)
    # The package finds the wheel's binary, though the environment is not on PATH.
    hint = "import foreread; print(list(foreread.hinted([2, 0, 1], range(3), path='/usr')))"
    done = run(work / "env/bin/python", "-c", hint, cwd=work, env={"PATH": "/usr/bin"})
    assert done.stdout == "[2, 0, 1]\n"
    assert list((work / "env").glob("lib/*/site-packages/foreread/py.typed"))
    assert "command was not found" not in done.stderr


def test_a_git_url(work):
    places = ["--git", ROOT.as_uri(), "--root", work, "--target-dir", TARGET]
    run("cargo", "install", "--locked", f"--profile={PROFILE}", *places, "foreread", cwd=work)
    check_demo(work / "bin/foreread", work)


def test_the_archive(installed):
    assert run(installed / "bin/foreread", "--version").stdout.startswith("foreread ")
    assert "cache" in (installed / "share/man/man1/foreread-mount.1").read_text()
    script = installed / "share/bash-completion/completions/foreread"
    assert "foreread" in run("bash", "-c", '. "$0" && complete -p foreread', script).stdout
