import os
import re
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from support import BINARY, DEPLOY, FILES, WORK, content, run

# These tests are slow, and run only when they are named.
collect_ignore = ["cluster"]

CONTAINERS_CONF = f"""
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "none"
log_driver = "k8s-file"
[network]
network_config_dir = "{WORK}/networks"
[engine]
# crun refuses a machine with both versions of cgroups.
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""
STORAGE_CONF = f"""
[storage]
driver = "vfs"
graphroot = "{WORK}/storage"
runroot = "/run/storage"
"""


@pytest.fixture(scope="session", autouse=True)
def machine():
    """Makes the namespaces look like a usual server."""
    assert os.getppid() == 1, "start these tests with deploy/tests/run"
    os.umask(0o022)
    BINARY.parent.mkdir()
    shutil.copy(os.environ["FOREREAD"], BINARY)
    os.environ["PATH"] = f"{BINARY.parent}:{os.environ['PATH']}"
    for state in "/run", "/dev/shm":
        run("mount", "-t", "tmpfs", "tmpfs", state)
    os.mknod("/run/fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
    os.chmod("/run/fuse", 0o666)
    run("mount", "--bind", "/run/fuse", "/dev/fuse")
    run("mount", "--rbind", WORK, WORK)
    run("mount", "--make-rshared", WORK)
    run("hostname", "localhost")


@pytest.fixture
def work():
    path = Path(tempfile.mkdtemp(dir=WORK))
    path.chmod(0o755)
    return path


@pytest.fixture(scope="session")
def dataset():
    root = WORK / "the dataset"
    for number in range(FILES):
        file = root / f"class{number % 5}/{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content(file))
    for name, owner, group, mode in (
        ("mine", 1000, 1000, 0o600),
        ("theirs", 1001, 1001, 0o600),
        ("team", 1001, 2000, 0o640),
    ):
        (root / name).write_text(name)
        os.chown(root / name, owner, group)
        os.chmod(root / name, mode)
    return root


@pytest.fixture(scope="session")
def images():
    """Builds the Dockerfile's last stage on `base`, a few of this machine's programs in place of Debian."""
    for variable, text in ("CONTAINERS_CONF", CONTAINERS_CONF), ("CONTAINERS_STORAGE_CONF", STORAGE_CONF):
        (WORK / variable).write_text(text)
        os.environ[variable] = str(WORK / variable)
    # runc makes the mount that holds a container's root private, so the volumes must be on another.
    (WORK / "storage").mkdir()
    run("mount", "--bind", "--make-private", WORK / "storage", WORK / "storage")
    base = WORK / "base"
    for name in "usr/bin", "usr/lib", "usr/lib64", "usr/sbin", "etc", "tmp":
        (base / name).mkdir(parents=True)
    (base / "tmp").chmod(0o1777)
    for name in "bin", "lib", "lib64", "sbin":
        (base / name).symlink_to(f"usr/{name}")
    programs = [f"/usr/bin/{name}" for name in ("cat", "sh", "setpriv", "sleep")]
    libraries = re.findall(r"(/\S+) \(0x", run("ldd", BINARY, *programs).stdout)
    for file in {*programs, *libraries}:
        copy = base / file.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    run("tar", "-cf", WORK / "base.tar", "-C", base, ".")
    path = "ENV PATH=/usr/local/bin:/usr/bin:/usr/sbin"
    run("podman", "import", "--change", path, WORK / "base.tar", "localhost/base")
    (WORK / "built/out").mkdir(parents=True)
    shutil.copy(BINARY, WORK / "built/out")
    stand_ins = ["--build-arg=BASE=localhost/base", f"--build-context=build={WORK}/built"]
    run("podman", "build", "--pull-never", *stand_ins, "--tag=foreread:0.1.0", DEPLOY)


@pytest.fixture
def podman(images):
    yield
    names = run("podman", "ps", "--all", "--format={{.Names}}").stdout.split()
    # Others live in the pause container's pid namespace, so it goes last.
    for name in sorted(names, key="pause".__eq__):
        log = run("podman", "logs", "--tail=30", name, check=False)
        print(f"--- {name}\n{log.stdout}{log.stderr}")
        run("podman", "rm", "--force", "--volumes", "--time=0", name)


@pytest.fixture(scope="session")
def installed():
    """What the release's archive puts in /usr/local."""
    archive = run(DEPLOY / "pack", BINARY, WORK / "dist").stdout.strip()
    prefix = WORK / "local"
    prefix.mkdir()
    run("tar", "-xf", archive, "-C", prefix, "--strip-components=1")
    return prefix
