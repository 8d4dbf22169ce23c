"""No history of frozen, killed and requeued jobs loses a checkpoint. docs/faults.md describes the method.

To play some histories again, set RELIGHT_HISTORIES to their numbers, as in "17,40", and choose the test with `-k`.
"""

import collections
import itertools
import logging
import os
import shutil

import pytest
from support.campaigns import report
from support.histories import BrokenPromiseError, History, Layout
from support.jobs import pretending

pytestmark = [pytest.mark.filterwarnings("ignore::relight.CheckpointWarning"), pytest.mark.timeout(3600)]

LAYOUTS = {
    "disk": Layout("shared disk", None, calls=100),
    "disk_with_mirror": Layout("shared disk", "disk", calls=240),
    "own_disks_with_mirror": Layout("own disk", "disk", calls=240),
    "bucket": Layout("bucket", None, calls=32),
    "own_disks_with_bucket": Layout("own disk", "bucket", calls=150),
}
HISTORIES = dict(zip(LAYOUTS, [600, 400, 600, 200, 200], strict=True))


class Campaign:
    """Plays histories in one layout, and goes on after a failure, so that it can say how many there were."""

    def __init__(self, name, folder, new_bucket):
        self._name, self._folder, self._new_bucket = name, folder, new_bucket
        self._counts = collections.Counter()
        self._failures = collections.defaultdict(list)  # by their kind: each one's number and story

    def play(self, number, seed, moment=None):
        self._folder.mkdir()
        history = History(f"{self._name} {seed}", LAYOUTS[self._name], self._folder, self._new_bucket(), moment)
        try:
            with pretending(self._folder):
                history.play()
        except BrokenPromiseError as error:
            self._failures[str(error).partition(":")[0]].append((number, [*history.story, str(error)]))
            self._counts["failed"] += 1
            print(f"\nHistory {number}: {error}", flush=True)  # A whole campaign takes minutes.
        self._counts.update(history.counts, histories=1)
        shutil.rmtree(self._folder)
        return history

    def judge(self, title):
        report(f"{title}, {self._name}", self._counts)
        lines = []
        for kind, failures in self._failures.items():
            number, story = min(failures, key=lambda failure: len(failure[1]))
            lines.append(f"{len(failures)} times: {kind}, in {[number for number, _ in failures[:20]]}. In {number}:")
            lines += [f"    {line}".replace(f"{self._folder}/", "") for line in story]
        if lines:
            pytest.fail("\n".join(lines), pytrace=False)


@pytest.fixture
def campaign(name, request, tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "relight")  # Every kill would be logged as a failed save.
    if "bucket" not in name:
        return Campaign(name, tmp_path.resolve() / "history", lambda: None)
    request.getfixturevalue("bucket")
    return Campaign(name, tmp_path.resolve() / "history", request.getfixturevalue("minio").fresh_url)


def chosen(numbers):
    asked_for = os.environ.get("RELIGHT_HISTORIES")
    return map(int, asked_for.split(",")) if asked_for else numbers


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_random_history_loses_nothing(name, campaign, scale):
    for seed in chosen(range(scale(HISTORIES[name]))):
        campaign.play(seed, seed)
    campaign.judge("random histories")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_job_frozen_at_each_call_in_turn_harms_no_successor(name, campaign, scale):
    stride = 1 if scale(100) == 100 else LAYOUTS[name].calls
    for moment in chosen(itertools.count(stride // 2, stride)):
        if not campaign.play(moment, "sweep", moment).reached_moment:
            break
    campaign.judge("frozen at each call")
