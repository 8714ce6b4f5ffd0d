"""The chart and the pods of the tests."""

import json

from control_plane import create, get, helm, kubectl
from support import DEPLOY, eventually, manifests

IMAGES = "/mnt/nas/datasets/images"
VALUES = {
    "sources": {
        "datasets": {"path": "/mnt/nas/datasets"},
        "runs": {
            "path": "/nas/runs",
            "volume": {"nfs": {"server": "127.0.0.1", "path": "/runs"}},
            "writable": True,
            "namespaces": ["vision"],
        },
    },
    "settings": {"cache-size": "64MiB", "memory": "16MiB", "max-files": 20_000_000},
    "admission": {
        "ids": {
            "vision": {"users": [1000], "groups": [1000, 2000]},
            "speech": {"users": [1001], "groups": [1001]},
        }
    },
    # A request is also a pod's share of a busy core. The two mounts must fit the node's one.
    "resources": {"requests": {"cpu": "400m", "memory": "100Mi"}},
}
USERS = {"vision": 1000, "speech": 1001}


def wait(condition):
    """At the pace of an emulated node."""
    return eventually(condition, 900, pause=5)


def install(*settings):
    flags = ["--install", "--namespace=foreread", "--values=-", *(f"--set={each}" for each in settings)]
    helm("upgrade", "foreread", DEPLOY / "helm/foreread", *flags, input=json.dumps(VALUES))


def await_driver():
    def is_up(daemons):
        status = daemons["status"]
        return status.get("observedGeneration") == daemons["metadata"]["generation"] and status["numberReady"]

    wait(lambda: all(map(is_up, get("daemonsets", "--namespace=foreread")["items"])))
    kubectl("rollout", "status", "--namespace=foreread", "--timeout=10m", "daemonset/foreread-plugin")
    wait(lambda: get("csinode", "localhost")["spec"]["drivers"])


def on_mount(verb, *flags):
    command = ["sh", "-c", 'exec foreread "$0" "$MOUNT" "$@"', verb, *flags]
    return kubectl("exec", "--namespace=foreread", "daemonset/foreread-mount-datasets", "--", *command).stdout


def mount_status():
    return json.loads(on_mount("status", "--json"))


def mount_total(name):
    return mount_status()["totals"][name]


def add_claim(name, namespace, path):
    """A claim on a directory of the node."""
    size, volume = {"storage": "1Gi"}, f"{namespace}-{name}"
    both = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    for kind, metadata, spec in (
        ("PersistentVolume", {"name": volume}, {"capacity": size, "hostPath": {"path": path}}),
        ("PersistentVolumeClaim", {"name": name}, {"resources": {"requests": size}, "volumeName": volume}),
    ):
        resource = {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": both | spec}
        create(resource, "--namespace", namespace)


class Pod:
    """That of csi-job.yaml. Unless it is given a command, it waits for `shell`."""

    def __init__(self, name, path=IMAGES, namespace="vision"):
        [job] = manifests("csi-job.yaml")
        self.spec = job["spec"]["template"]["spec"] | {"terminationGracePeriodSeconds": 1}
        self.name, self.namespace = name, namespace
        self.security, self.volume = self.spec["securityContext"], self.spec["volumes"][0]["csi"]
        [self.container] = self.spec["containers"]
        self.security |= dict.fromkeys(["runAsUser", "runAsGroup"], USERS.get(namespace, 1000))
        self.volume["volumeAttributes"]["path"] = path
        self.container |= {"image": "localhost/my-trainer", "imagePullPolicy": "Never"}
        self.container["command"] = ["sleep", "infinity"]

    def create(self, *flags, **options):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self.name}, "spec": self.spec}
        return create(pod, "--namespace", self.namespace, *flags, **options)

    def start(self):
        self.create()
        wait(lambda: self.phase() != "Pending")
        return self

    def kubectl(self, verb, *arguments, **options):
        return kubectl(verb, "--namespace", self.namespace, *arguments, **options)

    def phase(self):
        return get("pod", self.name, "--namespace", self.namespace)["status"]["phase"]

    def shell(self, script):
        """The output, or else the end of the complaint."""
        done = self.kubectl("exec", self.name, "--", "sh", "-c", script, check=False)
        return done.stderr.splitlines()[0].rpartition(": ")[2] if done.returncode else done.stdout

    def mount_failures(self):
        selector = f"--field-selector=reason=FailedMount,involvedObject.name={self.name}"
        return "".join(
            event["message"] for event in get("events", "--namespace", self.namespace, selector)["items"]
        )


def start_admin():
    """A pod that sees the node's processes, as root."""
    pod = Pod("admin", namespace="admin")
    pod.spec |= {"hostPID": True, "volumes": [], "securityContext": {}}
    pod.container |= {"volumeMounts": [], "securityContext": {"privileged": True}}
    return pod.start()
