"""Starts a manifest's containers under podman, as a kubelet would.

Arguments, users, privileges, volumes, propagation, pid sharing and probes all come from the manifest.
"""

import json
import sys

from support import DEPLOY, ROOT, eventually, manifests, run

PROPAGATION = {None: "rprivate", "HostToContainer": "rslave", "Bidirectional": "rshared"}
# The training image is this machine's programs, and the Python that runs the tests.
TRAINER_FILES = {
    **{path: path for path in ("/usr", sys.prefix, sys.base_prefix)},
    DEPLOY / "tests/train.py": "/job/train.py",
    ROOT / "python/foreread": "/job/foreread",
}


def execute(container, *command, user=None, check=True):
    return run("podman", "exec", *([f"--user={user}"] if user else []), container, *command, check=check)


class Pod:
    def __init__(self, manifest, node, claim):
        """`node` stands for the node's root directory, and `claim` for the PersistentVolumeClaim."""
        *config_maps, workload = manifests(manifest)
        self.name = workload["metadata"]["name"]
        self.spec = workload["spec"]["template"]["spec"]
        self.containers = {
            c["name"]: c for c in self.spec.get("initContainers", []) + self.spec["containers"]
        }
        self.volumes = {}
        for volume in self.spec["volumes"]:
            path = node / self.name / volume["name"]
            if "persistentVolumeClaim" in volume:
                path = claim
            elif "hostPath" in volume:
                path = node / volume["hostPath"]["path"].lstrip("/")
            path.mkdir(parents=True, exist_ok=True)
            if "emptyDir" in volume:
                path.chmod(0o777)
            elif "configMap" in volume:
                [source] = [c for c in config_maps if c["metadata"]["name"] == volume["configMap"]["name"]]
                for name, text in source["data"].items():
                    (path / name).write_text(text)
            self.volumes[volume["name"]] = path
        self._has_pause = False

    def start(self, name, *flags):
        container = self.containers[name]
        flags = [*flags, *self._pids(), *_security(container["securityContext"])]
        for mount in container["volumeMounts"]:
            options = (
                f"{'ro' if mount.get('readOnly') else 'rw'},{PROPAGATION[mount.get('mountPropagation')]}"
            )
            flags.append(f"--volume={self.volumes[mount['name']]}:{mount['mountPath']}:{options}")
        image, command = container["image"], container.get("command")
        if image == "my-trainer":
            image = "localhost/base"
            flags += [f"--volume={outer}:{inner}:ro" for outer, inner in TRAINER_FILES.items()]
        if name == "trainer":
            command = ["sleep", "infinity"]
        if command:
            flags.append(f"--entrypoint={json.dumps(command)}")
        run(
            "podman", "run", "-d", "--pull=never", f"--name={name}", *flags, image, *container.get("args", [])
        )
        if "startupProbe" in container:
            self.await_startup(name)

    def passes(self, name, probe):
        return execute(name, *self.containers[name][probe]["exec"]["command"], check=False).returncode == 0

    def await_startup(self, name):
        eventually(lambda: self.passes(name, "startupProbe"))

    def _pids(self):
        if self.spec.get("hostPID"):
            return ["--pid=host"]
        if not self.spec.get("shareProcessNamespace"):
            return []
        if not self._has_pause:
            run("podman", "run", "-d", "--init", "--name=pause", "localhost/base", "sleep", "infinity")
            self._has_pause = True
        return ["--pid=container:pause"]


def _security(context):
    yield f"--user={context['runAsUser']}:{context.get('runAsGroup', 0)}"
    if context.get("privileged"):
        yield "--privileged"
    if context.get("readOnlyRootFilesystem"):
        yield from ("--read-only", "--read-only-tmpfs=false")
    if context.get("allowPrivilegeEscalation") is False:
        yield "--security-opt=no-new-privileges"
    for capability in context.get("capabilities", {}).get("drop", []):
        yield f"--cap-drop={capability}"
