"""Threads follow the cores that a rank really has, and the store's latency."""

import os

import pytest

from relight._base import control_groups, cores


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Gives the share of a rank that is bound to `own` of its launcher's cores, under the control groups' `files`."""

    def share(own, launcher=None, groups="0::/", files=None, **environment):
        bound = {0: set(range(own)), os.getppid(): set(range(launcher or own))}
        monkeypatch.setattr(os, "sched_getaffinity", bound.__getitem__, raising=False)
        for variable in cores._LOCAL_SIZE_VARIABLES:
            monkeypatch.setenv(variable, environment.get(variable, ""))
        for name, text in {"own": groups, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(control_groups, "_MEMBERSHIPS", tmp_path / "own")
        monkeypatch.setattr(control_groups, "_MOUNT", tmp_path)
        return cores.own_cores.__wrapped__()

    return share


def test_ranks_divide_the_cores_once(host):
    assert host(64) == 64
    assert host(64, LOCAL_WORLD_SIZE="8") == 8
    assert host(2, LOCAL_WORLD_SIZE="8") == 1
    assert host(8, launcher=64, SLURM_STEP_TASKS_PER_NODE="8(x3),4") == 8
    assert host(64, LOCAL_WORLD_SIZE="0", OMPI_COMM_WORLD_LOCAL_SIZE="4") == 16


def test_a_quota_counts_wherever_it_is_set(host):
    limits = {"job/step/cpu.max": "max 100000", "job/cpu.max": "1600000 100000"}
    assert host(64, groups="0::/job/step", files=limits, LOCAL_WORLD_SIZE="8") == 2
    limits = {"cpu/pod/cpu.cfs_quota_us": "350000", "cpu/pod/cpu.cfs_period_us": "100000"}
    limits |= {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
    assert host(64, groups="5:memory:/job\n4:cpu,cpuacct:/pod", files=limits) == 3


@pytest.mark.parametrize(("own", "near", "far"), [(1, 4, 13), (2, 6, 26), (64, 16, 32)])
def test_a_distant_store_gets_more_requests(monkeypatch, own, near, far):
    monkeypatch.setattr(cores, "own_cores", lambda: own)
    assert (cores.transfers_for(0), cores.transfers_for(0.02)) == (near, far)
