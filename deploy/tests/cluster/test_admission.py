"""What the chart refuses: doubtful values, and pods that could pass for another user."""

import json

import pytest
from control_plane import helm
from support import DEPLOY, eventually
from workloads import Pod, install

pytestmark = pytest.mark.timeout(1800)


def refusal(pod):
    done = pod.create("--dry-run=server", check=False)
    return done.stderr if done.returncode else ""


@pytest.fixture
def policy(chart):
    """Pod Security allows anything in the namespace `admin`, so a refusal there is the chart's."""
    install("admission.ids.admin.users={1000}", "admission.ids.admin.groups={1000,2000}")
    eventually(lambda: refusal(Pod("a", namespace="foreread")) and not refusal(Pod("a", namespace="admin")))
    yield
    install()


def test_a_pod_cannot_choose_other_ids(policy):
    def changed(of_pod, of_container):
        pod = Pod("a", namespace="admin")
        pod.security |= of_pod
        pod.container["securityContext"] |= of_container
        return pod

    assert not refusal(changed({"fsGroup": 2000}, {"capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]}}))
    for of_pod, of_container, words in (
        ({"runAsUser": None}, {}, "must set runAsUser"),
        ({"runAsGroup": None}, {}, "must set runAsUser"),
        ({}, {"runAsUser": 0}, "no id of 0"),
        ({"supplementalGroups": [0]}, {}, "no id of 0"),
        ({}, {"runAsUser": 1001}, "admission.ids"),
        ({"fsGroup": 1001}, {}, "admission.ids"),
        ({"supplementalGroups": [2000, 1001]}, {}, "admission.ids"),
        ({}, {"allowPrivilegeEscalation": None}, "allowPrivilegeEscalation to false"),
        ({}, {"capabilities": None}, "drop ALL"),
        ({}, {"capabilities": {"drop": ["ALL"], "add": ["SETUID"]}}, "add none"),
    ):
        assert words in refusal(changed(of_pod, of_container)), (of_pod, of_container)


def test_every_container_counts_but_only_in_a_pod_with_a_volume(policy):
    pod = Pod("waiting", namespace="admin")
    root = pod.container | {"name": "root", "securityContext": {"runAsUser": 0}, "volumeMounts": []}
    pod.spec["schedulingGates"] = [{"name": "test"}]
    pod.create()
    patch = json.dumps({"spec": {"ephemeralContainers": [root]}})
    debug = ["pod/waiting", "--subresource=ephemeralcontainers", f"--patch={patch}"]
    assert "no id of 0" in pod.kubectl("patch", *debug, check=False).stderr
    pod.kubectl("delete", "pod/waiting")
    pod.spec["initContainers"] = [root]
    assert "no id of 0" in refusal(pod)
    pod.spec["volumes"][0] = {"name": "data", "emptyDir": {}}
    assert not refusal(pod)


def test_without_a_list_any_id_but_roots_will_do_and_groups_can_be_strict(policy):
    install("admission.ids=null", "admission.strictGroups=true")
    pod = Pod("a", namespace="foreread")
    eventually(lambda: "supplementalGroupsPolicy" in refusal(pod))
    pod.security |= {"supplementalGroupsPolicy": "Strict", "runAsUser": 4321}
    assert not refusal(pod)
    pod.security["runAsUser"] = 0
    assert "no id of 0" in refusal(pod)


@pytest.mark.parametrize(
    "values, words",
    [
        ("image=foreread", "no path is allowed"),
        ("sources.a.path=nas", "/sources/a/path"),
        ("sources.a.path=/nas,sources.a.namespace=vision", "'namespace' not allowed"),
        ("sources.a.path=/nas,sharedCache.key.name=a,sharedCache.key.key=b", "has no url"),
    ],
)
def test_doubtful_values_are_refused(api, values, words):
    template = ["template", DEPLOY / "helm/foreread", "--kube-version=1.34.0", f"--set={values}"]
    assert words in helm(*template, check=False).stderr


@pytest.mark.parametrize(
    "key_values, secret",
    [("", "foreread-shared-cache"), (",sharedCache.key.name=own,sharedCache.key.key=k", "own")],
)
def test_a_shared_cache_always_has_a_key(api, key_values, secret):
    values = f"sources.a.path=/nas,sharedCache.url.name=valkey,sharedCache.url.key=url{key_values}"
    rendered = helm("template", DEPLOY / "helm/foreread", "--kube-version=1.34.0", f"--set={values}").stdout
    assert "FOREREAD_SHARED_CACHE_KEY" in rendered and f'secretName: "{secret}"' in rendered
    assert ("kind: Secret" in rendered) == (not key_values)
