"""Unprivileged pods, with volumes of the CSI driver."""

import re
import secrets

import pytest
from control_plane import HOME, HOST, PROGRAMS, daemon, get, kubectl
from support import FILES, SAMPLE, content, run
from workloads import (
    Pod,
    add_claim,
    await_driver,
    install,
    mount_status,
    mount_total,
    on_mount,
    start_admin,
    wait,
)

pytestmark = pytest.mark.timeout(3000)

# Three epochs. The second and the third each wait for a file.
TRAIN = """
after() { until [ -e /tmp/$1 ]; do sleep 1; done; echo; }
{ echo; after killed; after upgraded; } | foreread run /data -- python /job/train.py /data shuffled
"""
# In each epoch, the scout lets so many calls of the dataset finish, to learn what a call reads.
SCOUTS_OWN_CALLS = 3


def plugin():
    [pod] = get("pods", "--namespace=foreread", "--selector=app.kubernetes.io/name=foreread-plugin")["items"]
    return pod


def replace_mount():
    selector = "--selector=app.kubernetes.io/component=datasets"
    kubectl("delete", "pods", "--namespace=foreread", "--timeout=5m", selector)
    wait(lambda: get("pods", "--namespace=foreread", selector)["items"])
    kubectl("wait", "pods", "--namespace=foreread", "--timeout=10m", "--for=condition=Ready", selector)


def test_a_pod_trains_across_a_kill_and_an_upgrade_of_the_plugin(driver):
    add_claim("python", "vision", "/python")
    pod, admin, opens = Pod("trainer"), start_admin(), mount_total("opens")
    pod.spec["volumes"].append({"name": "python", "persistentVolumeClaim": {"claimName": "python"}})
    pod.container["volumeMounts"].append({"name": "python", "mountPath": "/python"})
    pod.container["env"] = [{"name": "OMP_NUM_THREADS", "value": "1"}, {"name": "USER", "value": "trainer"}]
    pod.container["command"] = ["sh", "-c", TRAIN]
    [pid] = re.findall(r"(\d+) /usr/local/bin/foreread csi", admin.shell("ps -o pid,args"))
    pod.start()

    wait(lambda: mount_total("opens") > opens or pod.phase() != "Running")
    assert admin.shell(f"kill -KILL {pid}") == ""
    print(f"the plugin was killed after {mount_total('opens') - opens} opens")
    assert pod.shell("touch /tmp/killed") == ""
    wait(lambda: plugin()["status"]["containerStatuses"][0]["restartCount"] == 1)

    old = plugin()["metadata"]["uid"]
    install("sources.runs.namespaces={vision,other}", "settings.cache-size=48MiB")
    await_driver()
    assert plugin()["metadata"]["uid"] != old
    assert pod.shell("touch /tmp/upgraded") == ""
    wait(lambda: pod.phase() != "Running")
    assert pod.phase() == "Succeeded"
    assert pod.kubectl("logs", "trainer").stdout.splitlines().count("done") == 3
    assert 3 * FILES <= mount_total("opens") - opens <= 3 * (FILES + SCOUTS_OWN_CALLS)
    assert "order from the scout" in on_mount("status")
    assert mount_status()["usage"]["scout_failures"] == 0
    wait(lambda: mount_status()["cache_size"] == 48 << 20)


def test_pods_share_a_cache_and_keep_their_own_rights(driver):
    ours, theirs = Pod("ours"), Pod("theirs", "/mnt/nas/datasets", "speech")
    ours.security["fsGroup"] = 2000
    theirs.volume["readOnly"] = False
    ours.start(), theirs.start()
    assert ours.shell(f"cat /data/{SAMPLE}") == content(SAMPLE)
    fetched = mount_total("source_bytes_read")
    assert theirs.shell(f"cat /data/images/{SAMPLE}") == content(SAMPLE)
    assert mount_total("source_bytes_read") == fetched

    assert theirs.shell("cat /data/images/theirs") == "theirs"
    assert ours.shell("cat /data/theirs") == "Permission denied"
    assert ours.shell("cat /data/mine /data/team") == "mineteam"
    assert theirs.shell("cat /data/images/mine") == "Permission denied"
    assert theirs.shell("touch /data/images/theirs") == "Read-only file system"
    for outside in "link/secret", "../datasets2/secret":
        assert theirs.shell(f"cat /data/{outside}") == "No such file or directory"


def test_a_pod_writes_to_its_private_directory_if_it_asks_to(driver):
    writer, reader = Pod("writer", "/nas/runs/private"), Pod("reader", "/nas/runs/private")
    writer.volume["readOnly"] = False
    writer.security["fsGroup"] = 2000
    writer.start(), reader.start()
    assert writer.shell("echo weights >/data/checkpoint && stat -c '%u %g %a' /data") == "1000 1000 700\n"
    assert reader.shell("cat /data/checkpoint") == "weights\n"
    assert reader.shell("rm /data/checkpoint") == "Read-only file system"


def test_a_pod_that_names_another_path_never_starts(driver):
    forger = Pod("forger", "/nas/runs", "speech")
    forger.volume["volumeAttributes"]["csi.storage.k8s.io/pod.namespace"] = "vision"
    cases = {
        forger: "is not allowed",
        Pod("prefix", "/mnt/nas/datasets2"): "is not allowed",
        Pod("parent", "/mnt/nas/datasets/../datasets2"): "without `..`",
        Pod("link", "/mnt/nas/datasets/link"): "symlink",
        Pod("squashed", "/nas/runs/private/below"): "name the private directory above it",
    }
    for pod in cases:
        pod.create()
    for pod, words in cases.items():
        assert words in wait(pod.mount_failures)
        assert pod.phase() == "Pending"


def test_a_new_mount_pod_ends_old_volumes_and_keeps_the_cache(driver):
    old = Pod("old").start()
    assert old.shell(f"cat /data/{SAMPLE}") == content(SAMPLE)
    replace_mount()
    assert old.shell(f"cat /data/{SAMPLE}") == "Transport endpoint is not connected"
    assert Pod("new").start().shell(f"cat /data/{SAMPLE}") == content(SAMPLE)
    assert mount_total("source_bytes_read") == 0


@pytest.fixture
def valkey(api):
    """With TLS and a password. The Secret `valkey` has all that a mount needs."""
    password, names = secrets.token_hex(), ["-subj=/CN=valkey", f"-addext=subjectAltName=IP:{HOST}"]
    files = ["-keyout=tls.key", "-out=tls.pem", "-addext=basicConstraints=CA:FALSE"]
    run("openssl", "req", "-x509", "-newkey=rsa:2048", "-nodes", *names, *files, cwd=HOME)
    entries = [f"url=rediss://:{password}@{HOST}:6379", f"key={secrets.token_hex()}"]
    entries = [f"--from-file=ca={HOME}/tls.pem", *(f"--from-literal={entry}" for entry in entries)]
    kubectl("create", "secret", "generic", "valkey", "--namespace=foreread", *entries)
    settings = "--bind 127.0.0.1 --port 0 --tls-port 6379 --tls-auth-clients no --maxmemory 100mb"
    settings += f" --tls-cert-file tls.pem --tls-key-file tls.key --requirepass {password}"
    with daemon(PROGRAMS / "valkey-server", *settings.split()):
        yield


def test_the_mounts_take_their_valkey_from_a_secret(driver, valkey):
    install(*(f"sharedCache.{key}.name=valkey,sharedCache.{key}.key={key}" for key in ("url", "key", "ca")))
    replace_mount()
    wait(lambda: mount_status()["shared_cache"]["state"] == "up")
    pod = Pod("reader").start()
    on_mount("evict")
    assert pod.shell(f"cat /data/{SAMPLE}") == content(SAMPLE)
    wait(lambda: mount_status()["shared_cache"]["bytes_written"])
    on_mount("evict")
    assert pod.shell(f"cat /data/{SAMPLE}") == content(SAMPLE)
    shared = mount_status()["shared_cache"]
    assert shared["has_key"] and shared["hits"] == 1
