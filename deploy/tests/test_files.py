"""The deployment files, against their schemas and linters."""

import re
import sys
import tomllib

import kubernetes_validate
import pytest
import yaml
from support import DEPLOY, ROOT, manifests, run

MANIFESTS = sorted(file.name for file in (DEPLOY / "kubernetes").iterdir())


@pytest.mark.parametrize("version", ["1.32", "1.37"])
@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_fits_the_kubernetes_schema(name, version):
    for resource in manifests(name):
        kubernetes_validate.validate(resource, version, strict=True)


def test_the_schema_finds_a_misspelt_field():
    job = manifests("sidecar.yaml")[-1]
    job["spec"]["template"]["spec"]["containers"][0]["volumeMounts"][0]["mountPropogation"] = "None"
    with pytest.raises(kubernetes_validate.ValidationError, match="mountPropogation"):
        kubernetes_validate.validate(job, "1.37", strict=True)


@pytest.mark.parametrize(
    "schema, file",
    [("compose-spec", "deploy/compose.yaml"), ("github-workflows", ".github/workflows/release.yml")],
)
def test_a_file_fits_its_schema(schema, file):
    run(sys.executable, "-m", "check_jsonschema", f"--builtin-schema=vendor.{schema}", ROOT / file)


def test_the_scripts_pass_shellcheck():
    scripts = "mount.foreread pack slurm.sbatch tests/run tests/cluster/init tests/cluster/install"
    run("shellcheck", *(DEPLOY / name for name in scripts.split()))


def test_versions_follow_the_workspace():
    package = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
    files = [DEPLOY / "Dockerfile", DEPLOY / "compose.yaml", ROOT / ".github/workflows/release.yml"]
    files.append(DEPLOY / "helm/foreread/values.yaml")
    chart = yaml.safe_load((DEPLOY / "helm/foreread/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == package["version"]
    text = "".join(file.read_text() for file in [*files, *(DEPLOY / "kubernetes").iterdir()])
    assert set(re.findall(r"foreread:([\d.]+)", text)) == {package["version"]}
    assert set(re.findall(r'rust(?::|-toolchain: ")(\d+\.\d+)', text)) == {package["rust-version"]}
