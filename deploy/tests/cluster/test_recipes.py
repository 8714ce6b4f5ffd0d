"""The manifests that need no driver."""

import hashlib

import pytest
from control_plane import create, get, kubectl
from support import FILES, content, manifests
from workloads import IMAGES, add_claim, wait

pytestmark = pytest.mark.timeout(3000)

# Reads in a shuffled order, and prints one sum of the files' sums.
JOB = """
cd /data/nas && cat mine && ! cat theirs && echo &&
find class* -type f | shuf | xargs sha256sum | cut -c -64 | sort | sha256sum
"""


@pytest.fixture(scope="module")
def claim(api):
    add_claim("datasets", "admin", IMAGES)


def fit_to_node(spec):
    for container in spec.get("initContainers", []) + spec["containers"]:
        container.pop("resources", None)
        if container["image"] == "my-trainer":
            container |= {"image": "localhost/my-trainer", "imagePullPolicy": "Never"}
        if container["name"] == "trainer":
            container["command"] = ["sh", "-c", JOB]


@pytest.mark.parametrize("files", [["sidecar.yaml"], ["daemonset-job.yaml", "daemonset.yaml"]], ids=" ".join)
def test_a_job_reads_every_byte_and_ends(cluster, claim, files):
    for resource in (resource for file in files for resource in manifests(file)):
        if "spec" in resource:
            fit_to_node(resource["spec"]["template"]["spec"])
        create(resource, "--namespace=admin")
    [job] = (f"job/{job['metadata']['name']}" for job in get("jobs", "--namespace=admin")["items"])
    wait(lambda: {"succeeded", "failed"} & get(job, "--namespace=admin")["status"].keys())
    assert "failed" not in get(job, "--namespace=admin")["status"]

    sums = sorted(hashlib.sha256(content(f"{n}.jpg").encode()).hexdigest() + "\n" for n in range(FILES))
    log = kubectl("logs", "--namespace=admin", "--container=trainer", job).stdout
    assert hashlib.sha256("".join(sums).encode()).hexdigest() in log
    assert "Permission denied" in log
