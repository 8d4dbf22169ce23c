"""Kills and node wipes under torchrun, with a snapshot at every step: each loses two steps at most.

The hosts are network namespaces, each with a /dev/shm of its own, and the run's folder is a bucket on MinIO.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import hosts, minio
from support.campaigns import noting, report

pytestmark = [
    pytest.mark.skipif(os.environ.get("RELIGHT_TORTURE") != "1", reason="starts many jobs: make torture"),
    pytest.mark.timeout(3600),
]
KILLS = int(os.environ.get("RELIGHT_HOST_KILLS", 100))  # for both layouts together
SCRIPT = Path(hosts.__file__).with_name("train_on_hosts.py")
FOR_EVER = 10**9


class Cluster:
    """Starts one job after another, and reads the journal of the latest."""

    def __init__(self, machines, environment, folder, layout):
        self.machines = machines
        self._environment = environment
        self._folder = folder
        self._layout = layout
        self._ports = itertools.count(20000)
        self._launchers = []

    def start(self, run, order, last_step=FOR_EVER, per_host=1, **options):
        port = next(self._ports)
        self._journal = self._folder / f"journal-{port}"
        self._log = self._folder / f"log-{port}"
        self._journal.touch()
        self._size = len(order) * per_host
        arguments = (self._layout, run, self._journal, last_step, json.dumps({"copies": 2, **options}))
        addresses = [host.address for host in order]
        settings = {"log": self._log, "environment": self._environment}
        self._launchers = [
            host.start(hosts.torchrun, SCRIPT, arguments, addresses, host.address, per_host, port, **settings)
            for host in order
        ]

    def events(self, kind):
        whole_lines = self._journal.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, whole_lines) if event["event"] == kind]

    def resumed(self):
        self._wait_until(lambda: len(self.events("resumed")) == self._size)
        events = self.events("resumed")
        assert len({(event["step"], event["digest"]) for event in events}) == 1
        return events

    def reach(self, step):
        self._wait_until(lambda: self.furthest_step() >= step)

    def furthest_step(self):
        return max((event["step"] for event in self.events("stepped")), default=0)

    def finish(self):
        """Returns the digests that the job has noted, by step."""
        for launcher in self._launchers:
            launcher.join(600)
        assert [each.exitcode for each in self._launchers] == [0] * len(self._launchers), self._log.read_text()
        return {event["step"]: event["digest"] for event in self.events("digest")}

    def kill(self):
        for host in self.machines:
            host.kill()

    def _wait_until(self, condition):
        deadline = time.monotonic() + 240
        while not condition():
            is_running = all(launcher.is_alive() for launcher in self._launchers)
            assert (is_running and time.monotonic() < deadline) or condition(), self._log.read_text()
            time.sleep(0.02)


@pytest.fixture(params=["ddp", "fsdp2"])
def cluster(request, ranks, tmp_path):
    if reason := hosts.why_not() or (None if minio.binary() else "needs `minio`"):
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        switch, machines = stack.enter_context(hosts.network(4))
        (tmp_path / "data" / minio.BUCKET).mkdir(parents=True)
        address = f"{hosts.SWITCH_ADDRESS}:9000"
        command = [*switch.prefix, minio.binary(), "server", tmp_path / "data", "--address", address]

        def probe():
            request = f"import urllib.request as u; u.urlopen('http://{address}/minio/health/cluster', timeout=5)"
            words = [*switch.prefix, sys.executable, "-c", request]
            if subprocess.run(words, env={}, capture_output=True).returncode:
                raise OSError("MinIO isn't up yet")

        stack.enter_context(minio.serving(command, tmp_path, minio.SETTINGS, probe))
        environment = minio.Minio(0, tmp_path).environment | {"AWS_ENDPOINT_URL": f"http://{address}"}
        yield Cluster(machines, environment | {"NO_PROXY": "*", "no_proxy": "*"}, tmp_path, request.param)


def new_run():
    return f"s3://{minio.BUCKET}/{secrets.token_hex(6)}"


def assert_from_memory(events):
    for event in events:
        assert event["path"].startswith("/dev/shm/") and not event["from_bucket"], event


def test_a_kill_or_a_lost_host_costs_two_steps_at_most(cluster, request):
    rng, run, counts = random.Random(request.node.name), new_run(), collections.Counter()
    order = cluster.machines[:3]
    resumed_with = {}
    furthest = 0
    for life in range(KILLS // 2 + 1):
        rng.shuffle(order)
        is_last = life == KILLS // 2
        cluster.start(run, order, furthest + 5 if is_last else FOR_EVER)
        with noting(f"life {life}"):
            events = cluster.resumed()
            step = events[0]["step"]
            if life:
                assert_from_memory(events)
                assert all(event["exact"] and not event["warned"] for event in events), events
                assert 0 <= furthest - step <= 2
                assert resumed_with.setdefault(step, events[0]["digest"]) == events[0]["digest"]
                counts[f"lost {furthest - step} steps"] += 1
            if is_last:
                break
            cluster.reach(step + rng.randint(3, 8))
        time.sleep(rng.uniform(0, 0.2))
        if rng.random() < 0.5:
            rng.choice(order).wipe()
            counts["node wipes"] += 1
        else:
            os.kill(rng.choice(events)["pid"], signal.SIGKILL)
            counts["kills"] += 1
        time.sleep(rng.uniform(0, 0.2))  # The others go on for a moment, until they fail or their launcher acts.
        cluster.kill()
        furthest = cluster.furthest_step()
    ended_with = cluster.finish()
    report(f"{KILLS // 2} lives cut short, {request.node.callspec.id}", counts)

    cluster.start(new_run(), order, furthest + 5, digests_at=list(resumed_with))
    assert cluster.finish() == resumed_with | ended_with


def test_a_smaller_or_larger_world_gets_equal_values_and_too_many_losses_go_back(cluster):
    run = new_run()
    a, b, c, d = cluster.machines

    def live(order, steps, per_host=1):
        """Returns what the job resumed with, and its digests from then until it was killed."""
        cluster.start(run, order, per_host=per_host, digests_at=list(range(200)))
        events = cluster.resumed()
        cluster.reach(events[0]["step"] + steps)
        cluster.kill()
        return events, {event["step"]: event["digest"] for event in cluster.events("digest")}

    _, digests = live([a, b, c], 30)
    every_digest = dict(digests)
    a.wipe()
    for order, per_host in (([c, b], 1), ([d, b, a, c], 1), ([c, a, d], 2)):
        events, later = live(order, 4, per_host)
        assert_from_memory(events)
        assert events[0]["digest"] == digests[events[0]["step"]] and not events[0]["exact"]
        digests = later
        every_digest |= later

    for host in (c, a):
        host.wipe()
    events, _ = live([a, d, c], 1, per_host=2)
    first = next(event for event in events if event["rank"] == 0)
    assert first["path"].startswith(run) and first["digest"] == every_digest[first["step"]]
    assert any("too many nodes have been lost" in message for message in first["warned"])
