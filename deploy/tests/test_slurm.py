"""The batch script, on a real Slurm of one node, for a user other than root."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import DEPLOY, SAMPLE, WORK, content, eventually, is_mounted, run

NOBODY = 65534
HOME = WORK / "slurm"
SLURM_CONF = f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
StateSaveLocation={HOME}/state
SlurmdSpoolDir={HOME}/spool
SlurmdParameters=config_overrides
MessageTimeout=60
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""
# This Slurm trusts any caller, so it gets a network of its own.
INSIDE = ["nsenter", "--net=/run/netns/slurm"]


def slurm(*command, **options):
    return run(*INSIDE, *command, **options).stdout.strip()


@pytest.fixture(scope="module")
def cluster():
    run("ip", "netns", "add", "slurm")
    slurm("ip", "link", "set", "lo", "up")
    # With 127.0.0.1 alone, getaddrinfo says that there is no IPv4.
    slurm("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    for name in "state", "spool":
        (HOME / name).mkdir(parents=True)
    (HOME / "slurm.conf").write_text(SLURM_CONF)
    shutil.copy(DEPLOY / "slurm.sbatch", HOME)
    os.environ["SLURM_CONF"] = str(HOME / "slurm.conf")
    daemons = [subprocess.Popen([*INSIDE, f"/usr/sbin/{name}", "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        eventually(lambda: slurm("sinfo", "-ho", "%t", check=False) == "idle")
        yield
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


@pytest.fixture
def submit(cluster, dataset, work):
    os.chown(work, NOBODY, NOBODY)
    os.chown(dataset, NOBODY, NOBODY)

    def submit(script, *flags):
        flags = ["--parsable", "--output=log", "--open-mode=append", *flags]
        command = ["sbatch", *flags, HOME / "slurm.sbatch", dataset, "sh", "-c", script]
        variables = os.environ | {"XDG_CACHE_HOME": str(work)}
        return slurm(f"--setuid={NOBODY}", f"--setgid={NOBODY}", *command, cwd=work, env=variables)

    yield submit
    print((work / "log").read_text())
    os.chown(dataset, 0, 0)
    (dataset / "checkpoint").unlink(missing_ok=True)
    for point in mount_points():
        run("rmdir", point, check=False)


def mount_points():
    return list(Path("/tmp").glob(f"foreread-{NOBODY}-*"))


def await_end(job):
    eventually(lambda: not slurm("squeue", "--noheader", f"--job={job}"), 200, pause=0.5)


def finish(job):
    await_end(job)
    eventually(lambda: not any(map(is_mounted, mount_points())))
    return slurm("scontrol", "show", "job", job)


def test_a_job_reads_through_its_mount_and_keeps_its_status(submit, work):
    job = submit(f'cat "$DATA/{SAMPLE}" >copy; exit 3')
    assert "ExitCode=3:0" in finish(job)
    assert (work / "copy").read_text() == content(SAMPLE)


def test_a_cancelled_job_leaves_no_mount(submit, work):
    job = submit("touch started; sleep 200")
    eventually((work / "started").exists)
    slurm("scancel", job)
    assert "JobState=CANCELLED" in finish(job)


def test_the_mount_outlasts_a_warning_signal(submit, work):
    job = submit(f"trap 'sleep 1; cat $DATA/{SAMPLE} >copy; exit' USR1; touch started; sleep 200 & wait")
    eventually((work / "started").exists)
    slurm("scancel", "--signal=USR1", job)
    finish(job)
    assert (work / "copy").read_text() == content(SAMPLE)


def test_a_job_that_reaches_its_time_limit_saves_its_checkpoint(submit, dataset):
    job = submit("trap 'sleep 2; echo weights >$DATA/checkpoint; exit' TERM; sleep 200 & wait", "--time=1")
    assert "JobState=TIMEOUT" in finish(job)
    assert (dataset / "checkpoint").read_text() == "weights\n"


def test_jobs_on_one_node_share_a_mount_that_outlasts_the_first(submit, work):
    first = submit("stat -c %d $DATA >first; sleep 200")
    eventually((work / "first").exists)
    script = f"stat -c %d $DATA >second; until [ -e go ]; do sleep 0.1; done; cat $DATA/{SAMPLE} >copy"
    second = submit(script)
    eventually((work / "second").exists)
    slurm("scancel", first)
    await_end(first)
    (work / "go").touch()
    assert "JobState=COMPLETED" in finish(second)
    assert (work / "first").read_text() == (work / "second").read_text()
    assert (work / "copy").read_text() == content(SAMPLE)
