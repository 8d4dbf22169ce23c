"""The manual's recipe on a real Slurm. That has no authentication here, so it runs only where there is no network."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import relight

MANUAL = Path(__file__).parents[2] / "docs" / "preemption.md"
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 State=UNKNOWN
PartitionName=graceful Nodes={host} Default=YES PriorityTier=1 GraceTime=120 State=UP
PartitionName=abrupt Nodes={host} PriorityTier=1 State=UP
PartitionName=urgent Nodes={host} PriorityTier=2 PreemptMode=off State=UP
"""
# It trains until it is stopped, and saves only then. After a restart it takes one more step and ends.
TRAIN = """
import os, pathlib, time
import torch, relight

if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
state = {"steps": torch.zeros(())}
with relight.Checkpointer("run", state) as checkpointer:
    step = checkpointer.resume().step
    assert state["steps"] == step
    assert not os.path.exists("fail")
    while True:
        step += 1
        state["steps"] += 1
        if os.path.exists("finish") or "SLURM_RESTART_COUNT" in os.environ:
            checkpointer.save(step)
            break
        if checkpointer.stop_requested():
            time.sleep(3)  # A real step or save is long enough for an early kill to show.
            checkpointer.save(step)
        pathlib.Path("training").touch()
        time.sleep(0.2)
"""
pytestmark = pytest.mark.timeout(900)


def command(*words, **options):
    return subprocess.run(words, check=True, capture_output=True, text=True, **options).stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    assert shutil.which("slurmctld"), "install Debian's slurmctld, slurmd and slurm-client"
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this needs a network namespace of its own"
    home = tmp_path_factory.mktemp("slurm")
    (home / "slurm.conf").write_text(SETTINGS.format(host=socket.gethostname().partition(".")[0], home=home))
    with pytest.MonkeyPatch.context() as patch, open(home / "log", "w") as log:
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        daemons = [subprocess.Popen([name, "-D"], stdout=log, stderr=log) for name in ("slurmctld", "slurmd")]
        try:
            wait_until(lambda: "idle" in subprocess.run(["sinfo"], capture_output=True, text=True).stdout)
            yield
        finally:
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()


class Job:
    def __init__(self, folder):
        self.folder, self.id = folder, None

    def submit(self, *options):
        self.id = command("sbatch", "--parsable", "--cpus-per-task=16", *options, "job.sh", cwd=self.folder)

    def wait_for_training(self):
        wait_until(lambda: (self.folder / "training").exists() or self.has_ended())

    def fact(self, name):
        return re.search(rf"{name}=(\S+)", command("scontrol", "show", "job", self.id))[1]

    def has_ended(self):
        return self.fact("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")

    def outcome(self):
        """Returns how the job ended, how often it was restarted, and how many checkpoints it made."""
        wait_until(self.has_ended)
        return self.fact("JobState"), int(self.fact("Restarts")), len(relight.list_checkpoints(self.folder / "run"))


@pytest.fixture(params=["torchrun", "python"])
def job(request, slurm, tmp_path):
    section = MANUAL.read_text().partition("## Slurm")[2]
    recipe = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    if request.param == "python":
        recipe = re.sub(r"(?m)^srun .*", re.search(r"`(srun python .*?)`", section)[1], recipe)
    (tmp_path / "job.sh").write_text(recipe)
    (tmp_path / "train.py").write_text(TRAIN)
    job = Job(tmp_path)
    yield job
    subprocess.run(["scancel", job.id], capture_output=True)
    wait_until(lambda: not command("squeue", "--noheader"))
    print(*(log.read_text() for log in tmp_path.glob("slurm-*.out")))


def test_a_job_that_nears_its_time_limit_saves_and_goes_on(job):
    job.submit("--time=60")
    job.wait_for_training()
    command("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    wait_until(lambda: job.fact("Restarts") != "0" or job.has_ended())
    command("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert job.outcome() == ("COMPLETED", 1, 2)


@pytest.mark.parametrize("partition", ["graceful", "abrupt"])
def test_a_preempted_job_saves_and_goes_on(job, partition):
    job.submit(f"--partition={partition}")
    job.wait_for_training()
    command("sbatch", "--partition=urgent", "--cpus-per-task=16", "--output=/dev/null", "--wrap=true", cwd=job.folder)
    assert job.outcome() == ("COMPLETED", 1, 2)


@pytest.mark.parametrize(("end", "outcome"), [("fail", ("FAILED", 0, 0)), ("finish", ("COMPLETED", 0, 1))])
def test_a_job_that_fails_or_finishes_is_not_requeued(job, end, outcome):
    (job.folder / end).touch()
    job.submit()
    assert job.outcome() == outcome


def test_a_cancelled_job_saves_and_is_not_requeued(job):
    job.submit()
    job.wait_for_training()
    command("scancel", job.id)
    assert job.outcome() == ("CANCELLED", 0, 1)
