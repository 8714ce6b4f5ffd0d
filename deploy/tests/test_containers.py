"""foreread and an unprivileged job, in two real containers."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from pods import Pod, execute
from support import BINARY, DEPLOY, FILE_BYTES, FILES, ROOT, SAMPLE, content, eventually, is_mounted, run

# Together they hold a fifth of the dataset, so only prediction gives more hits than that.
SMALL = [f"--env=FOREREAD_{name}={FILES * FILE_BYTES // 10}" for name in ("CACHE_SIZE", "MEMORY")]
# On a busy machine the seed search, which takes only idle time, may need a few epochs.
MAX_EPOCHS = 15


def status(container="foreread"):
    return json.loads(execute(container, "foreread", "status", "/data/nas", "--json").stdout)


def read(name, container="trainer"):
    done = execute(container, "cat", f"/data/nas/{name}", check=False)
    return done.stdout or done.stderr.strip().rpartition(": ")[2]


def train_until_foreseen(order):
    variables = ["--env=OMP_NUM_THREADS=1", "--env=USER=trainer"]
    command = [
        "podman",
        "exec",
        "-i",
        *variables,
        "trainer",
        sys.executable,
        "/job/train.py",
        "/data/nas",
        order,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        for _ in range(MAX_EPOCHS):
            before = status()["totals"]
            print(file=job.stdin, flush=True)
            assert job.stdout.readline() == "done\n"
            after = status()
            opens, hits, late = (after["totals"][name] - before[name] for name in ("opens", "hits", "late"))
            print(f"{opens} opens, {hits} hits, {late} late")
            assert opens == FILES
            if hits + late > 0.8 * opens:
                return after
    pytest.fail(f"the order was never foreseen: {after['streams']}")


def check_restarts(sidecar, trainer, point, await_mount):
    assert read(SAMPLE, trainer) == content(SAMPLE)
    run("podman", "stop", "--time=60", sidecar)
    assert run("podman", "inspect", "--format={{.State.ExitCode}}", sidecar).stdout == "0\n"
    assert not is_mounted(point)
    run("podman", "start", sidecar)
    await_mount()
    assert read(SAMPLE, trainer) == content(SAMPLE)
    assert status(sidecar)["totals"]["source_bytes_read"] == 0, "the cache outlives the container"

    run("podman", "kill", sidecar)
    run("podman", "wait", sidecar)
    eventually(lambda: read("class1/1.jpg", trainer) == "Transport endpoint is not connected")
    run("podman", "start", sidecar)
    await_mount()
    assert read("class1/1.jpg", trainer) == content("1.jpg")
    run("podman", "stop", "--time=60", sidecar)
    assert not is_mounted(point), "the dead mount was cleared, not covered"


@pytest.fixture(params=[True, False], ids=["shared pids", "hidden pids"])
def pod(request, podman, work, dataset):
    pod = Pod("sidecar.yaml", work, dataset)
    assert pod.spec["shareProcessNamespace"]
    pod.spec["shareProcessNamespace"] = request.param
    return pod


def test_a_sidecar_foresees_the_job(pod):
    pod.start("foreread", *SMALL)
    pod.start("trainer")
    assert train_until_foreseen("shuffled")["pids_hidden"] != pod.spec["shareProcessNamespace"]
    assert pod.passes("foreread", "livenessProbe")


def test_the_job_has_its_own_rights_and_outlives_a_restart(pod):
    pod.start("foreread")
    pod.start("trainer", "--group-add=2000")
    assert execute("foreread", "cat", "/data/nas/theirs").stdout == "theirs"
    assert read("mine") == "mine"
    assert read("theirs") == "Permission denied"
    assert read("team") == ("team" if pod.spec["shareProcessNamespace"] else "Permission denied")
    check_restarts("foreread", "trainer", pod.volumes["data"] / "nas", lambda: pod.await_startup("foreread"))
    assert run("podman", "inspect", "--format={{.State.Running}}", "trainer").stdout == "true\n"


def test_a_job_gives_hints_as_the_manual_says(pod):
    manual = (ROOT / "docs/hints.md").read_text()
    changes = yaml.safe_load(manual.partition("```yaml")[2].partition("```")[0])
    pod.containers["foreread"]["command"] = changes["foreread"]["command"]
    pod.containers["trainer"]["volumeMounts"] += changes["trainer"]["volumeMounts"]
    pod.start("foreread", *SMALL)
    pod.start("trainer", f"--volume={BINARY}:/job/bin/foreread:ro", "--env=FOREREAD=/job/bin/foreread")
    train_until_foreseen("hinted")
    assert read("theirs") == "Permission denied"


def test_a_job_waits_for_its_nodes_daemon(podman, work, dataset):
    daemon, job = Pod("daemonset.yaml", work, dataset), Pod("daemonset-job.yaml", work, dataset)
    job.start("wait-for-foreread")
    job.start("trainer")
    assert run("podman", "inspect", "--format={{.State.Running}}", "wait-for-foreread").stdout == "true\n"
    daemon.start("foreread")
    assert run("podman", "wait", "wait-for-foreread").stdout == "0\n"
    assert read("theirs") == "Permission denied"
    assert not status()["pids_hidden"]
    check_restarts(
        "foreread", "trainer", daemon.volumes["data"] / "nas", lambda: daemon.await_startup("foreread")
    )


@pytest.fixture
def engine(podman):
    """The address of a podman that speaks Docker's API."""
    socket = "/run/engine.sock"
    with subprocess.Popen(["podman", "system", "service", "--time=0", f"unix://{socket}"]) as service:
        try:
            eventually(lambda: os.path.exists(socket))
            yield f"unix://{socket}"
        finally:
            service.terminate()


def test_compose(engine, work, dataset):
    trainer = {"command": ["sleep", "infinity"], "network_mode": "none", "stop_signal": "SIGKILL"}
    (work / "override.yaml").write_text(yaml.safe_dump({"services": {"trainer": trainer}}))
    (work / "share").mkdir()
    variables = {"SOURCE": str(dataset), "SHARE": str(work / "share"), "TRAINER": "localhost/base"}
    files = ["-f", DEPLOY / "compose.yaml", "-f", work / "override.yaml"]
    compose = ["/usr/bin/docker-compose", "--host", engine, "--project-name=test", *files]
    sidecar, trainer = "test_foreread_1", "test_trainer_1"

    def await_health():
        # Without systemd's timers, podman checks only when asked.
        eventually(lambda: run("podman", "healthcheck", "run", sidecar, check=False).returncode == 0)

    up = subprocess.Popen([*compose, "up", "--detach", "--no-build"], env=os.environ | variables)
    try:
        await_health()
        assert up.wait(90) == 0
    finally:
        up.kill()
    assert read("mine", trainer) == "mine"
    assert read("theirs", trainer) == "Permission denied"
    assert not status(sidecar)["pids_hidden"]
    check_restarts(sidecar, trainer, work / "share/nas", await_health)
    run(*compose, "down", "--volumes", env=os.environ | variables)
