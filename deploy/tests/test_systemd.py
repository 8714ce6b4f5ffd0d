"""The unit and the fstab helper, under a real systemd in a container."""

import json

import pytest
from pods import execute
from support import DEPLOY, SAMPLE, content, eventually, run

FSTAB_LINE = r"/nas\040one /mnt/data foreread ro,allow_other,cache-size=64MiB,noauto,_netdev,x-note 0 0"


def host(*command, **options):
    return execute("host", *command, **options)


def status(point):
    return json.loads(host("foreread", "status", point, "--json").stdout)


def has_mount():
    return "fuse.foreread" in host("cat", "/proc/self/mountinfo").stdout


@pytest.fixture
def etc(podman, installed, dataset, work):
    """Boots a machine that has foreread installed, and none of its other services."""
    units = work / "systemd/system"
    units.mkdir(parents=True)
    for target in "default", "sysinit", "basic":
        (units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    for wants in "/usr/lib/systemd/system/sysinit.target.wants", "/usr/lib/systemd/system/basic.target.wants":
        (units / wants.rpartition("/")[2]).mkdir()
        for unit in run("ls", wants, check=False).stdout.split():
            (units / wants.rpartition("/")[2] / unit).symlink_to("/dev/null")
    (work / "fstab").write_text(FSTAB_LINE + "\n")
    (work / "passwd").write_text("root:x:0:0::/:/bin/sh\n")
    (work / "foreread").mkdir()
    volumes = {"/usr": "/usr", installed: "/usr/local", installed / "sbin": "/usr/sbin", dataset: "/nas one"}
    flags = [f"--volume={outer}:{inner}:ro" for outer, inner in volumes.items()]
    flags += [f"--volume={work}:/etc", "--device=/dev/fuse", "--cap-add=SYS_ADMIN", "--systemd=always"]
    flags += ["--security-opt=apparmor=unconfined", "--tty"]
    run("podman", "run", "-d", "--name=host", *flags, "localhost/base", "/lib/systemd/systemd")
    eventually(lambda: host("systemctl", "is-active", "default.target", check=False).returncode == 0)
    return work


def test_the_unit_is_ready_restarts_and_stops(etc):
    settings = "SOURCE=/nas one\nMOUNTPOINT=/mnt/data\nFOREREAD_CACHE_SIZE=64MiB\n"
    (etc / "foreread/nas.env").write_text(settings)
    assert host("systemd-analyze", "verify", "--man=no", "foreread@nas.service").stderr == ""
    host("systemctl", "start", "foreread@nas")
    assert host("cat", f"/mnt/data/{SAMPLE}", user="1000").stdout == content(SAMPLE)
    assert status("/mnt/data")["cache_size"] == 64 << 20

    def show(name):
        return host("systemctl", "show", "--value", f"--property={name}", "foreread@nas").stdout.strip()

    host("sh", "-c", f"kill -KILL {show('MainPID')}")
    eventually(lambda: show("NRestarts") == "1" and show("ActiveState") == "active")
    assert host("cat", f"/mnt/data/{SAMPLE}", user="1000").stdout == content(SAMPLE)
    host("systemctl", "stop", "foreread@nas")
    assert show("Result") == "success"
    assert not has_mount()


def test_the_unit_fails_without_its_source(etc):
    (etc / "foreread/nas.env").write_text("SOURCE=/missing\nMOUNTPOINT=/mnt/data\n")
    assert host("systemctl", "start", "foreread@nas", check=False).returncode
    assert not has_mount()


@pytest.mark.parametrize(
    "start, stop",
    [("mount /mnt/data", "umount /mnt/data"), ("systemctl start /mnt/data", "systemctl stop /mnt/data")],
    ids=["mount", "systemd"],
)
def test_a_line_of_fstab(etc, start, stop):
    host("mkdir", "-p", "/mnt/data")
    host(*start.split())
    assert host("cat", f"/mnt/data/{SAMPLE}", user="1000").stdout == content(SAMPLE)
    assert status("/mnt/data")["cache_size"] == 64 << 20
    assert host("findmnt", "-no", "VFS-OPTIONS", "/mnt/data").stdout.startswith("ro,")
    assert "already mounted" in host("mount", "/mnt/data").stderr
    host(*stop.split())
    assert not has_mount()


@pytest.mark.parametrize(
    "arguments, code, message",
    [
        (["-o", "cache-size=lots"], 32, "not a size"),
        (["-o", "cache-sise=1G"], 32, "--cache-sise"),
        (["-o", "noexec"], 32, "--noexec"),
        (["-o", "rw,remount"], 1, "cannot be changed in place"),
        (["-f", "-o", "ro"], 0, ""),
    ],
)
def test_the_helper_mounts_nothing(dataset, work, arguments, code, message):
    done = run(DEPLOY / "mount.foreread", dataset, work / "point", *arguments, check=False)
    assert done.returncode == code
    assert message in done.stderr
    assert not (work / "point").exists()
