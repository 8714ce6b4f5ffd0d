import os
from pathlib import Path

import control_plane
import node as guest
import pytest
from control_plane import HOME, TOOLS, add_namespace, get, kubectl
from support import WORK, eventually, run
from workloads import await_driver, install


@pytest.fixture(scope="session")
def api():
    run(Path(__file__).with_name("install"), TOOLS)
    with control_plane.start():
        for name in "foreread", "admin":
            add_namespace(name, "privileged")
        for name in "vision", "speech":
            add_namespace(name, "restricted")
        yield


@pytest.fixture(scope="session")
def chart(api):
    install()


@pytest.fixture(scope="session")
def node(api, images, dataset):
    export = WORK / "export"
    for name in "datasets", "datasets2", "runs/private":
        (export / name).mkdir(parents=True)
    run("cp", "--archive", dataset, export / "datasets/images")
    (export / "datasets2/secret").write_text("secret")
    (export / "datasets/link").symlink_to("../datasets2")
    os.chown(export / "runs/private", 1000, 1000)
    os.chmod(export / "runs/private", 0o700)

    with guest.start(export) as emulator:

        def is_ready():
            assert emulator.poll() is None, (HOME / "qemu-system-x86_64.log").read_text()[-5000:]
            conditions = [each for item in get("nodes")["items"] for each in item["status"]["conditions"]]
            return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)

        eventually(is_ready, 900, pause=3)
        yield


@pytest.fixture
def cluster(node):
    """Prints what a failed test needs, and checks that every pod can be removed."""
    yield
    print(kubectl("get", "pods,events", "--all-namespaces").stdout[-8000:])
    for pod in get("pods", "--all-namespaces")["items"]:
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        log = kubectl("logs", "--all-containers", "--tail=20", "--namespace", namespace, name, check=False)
        print(f"--- {name}\n{log.stdout}")
    for namespace in "vision", "speech", "admin":
        kubectl("delete", "jobs,daemonsets,pods", "--all", "--timeout=5m", "--namespace", namespace)


@pytest.fixture
def driver(cluster, chart):
    await_driver()
