"""Kubernetes without its node. It runs on the host, where it is fast, in a network that has only loopback."""

import contextlib
import json
import os
import secrets
import subprocess
from pathlib import Path

from support import WORK, eventually, run

TOOLS = Path(os.environ.get("CI_TOOLS", "/var/tmp/foreread-ci"))
PROGRAMS = TOOLS / "kubernetes/bin"
HOME = WORK / "cluster"
INSIDE = ["nsenter", "--net=/run/netns/cluster"]
# What the node calls the host's loopback.
HOST = "10.0.2.2"
TOKEN = secrets.token_hex()
KUBECONFIG = f"--kubeconfig={HOME}/kubeconfig"
KUBECTL = [*INSIDE, PROGRAMS / "kubectl", KUBECONFIG, f"--cache-dir={HOME}/kubectl"]


def kubectl(*arguments, **options):
    return run(*KUBECTL, *arguments, **options)


def helm(*arguments, **options):
    return run(*INSIDE, PROGRAMS / "helm", KUBECONFIG, *arguments, env=os.environ | {"HOME": HOME}, **options)


def get(*arguments):
    return json.loads(kubectl("get", "--output=json", *arguments).stdout)


def create(resource, *arguments, **options):
    return kubectl("create", "--filename=-", *arguments, input=json.dumps(resource), **options)


def kubeconfig(address):
    server = {"server": f"https://{address}:6443", "insecure-skip-tls-verify": True}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
    )


@contextlib.contextmanager
def daemon(program, *arguments):
    """Its output goes to a log of its name."""
    with (HOME / f"{Path(program).name}.log").open("w") as log:
        process = subprocess.Popen(
            [*INSIDE, program, *arguments], cwd=HOME, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def start():
    HOME.mkdir(mode=0o700)
    run("ip", "netns", "add", "cluster")
    run(*INSIDE, "ip", "link", "set", "lo", "up")
    (HOME / "kubeconfig").write_text(kubeconfig("127.0.0.1"))
    (HOME / "tokens").write_text(f"{TOKEN},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", HOME / "accounts.key", "2048")
    api_server = [
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        f"--advertise-address={HOST}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--cert-dir=certificates",
        "--token-auth-file=tokens",
        "--service-account-issuer=https://localhost",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--allow-privileged",
        # The node is called localhost, and the emulator forwards the kubelet's port.
        "--kubelet-preferred-address-types=Hostname",
    ]
    client = [KUBECONFIG, "--leader-elect=false", "--secure-port=0"]
    with daemon(PROGRAMS / "etcd"), daemon(PROGRAMS / "kube-apiserver", *api_server):
        eventually(lambda: kubectl("get", "--raw=/readyz", check=False).returncode == 0, 300)
        with (
            daemon(PROGRAMS / "kube-controller-manager", *client, "--node-monitor-grace-period=10m"),
            daemon(PROGRAMS / "kube-scheduler", *client),
        ):
            yield


def add_namespace(name, level):
    """`level` is that of Pod Security."""
    labels = {"pod-security.kubernetes.io/enforce": level}
    create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    eventually(lambda: get("serviceaccounts", "--namespace", name)["items"])
