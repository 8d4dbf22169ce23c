"""Power cuts. A kill leaves the page cache intact, so only these tell whether an fsync is missing."""

import collections
import itertools
import os
import random
import threading

import pytest
from support.campaigns import noting, report
from support.disks import after_power_cut, new_disk
from support.stamped import new_state, restamp, stamps_in
from support.syscalls import intercepted, path_of

import relight

pytestmark = pytest.mark.timeout(3600)

CHANGING = {"fsync", "link", "makedirs", "pwrite", "replace", "rmdir", "unlink"}


def run_of(**options):
    def scenario(disk, durable):
        state = new_state()
        mirror = {"mirror": disk / "mirror"} if options.get("incremental") else {}
        with relight.Checkpointer(disk / "new/run", state, **options, **mirror) as checkpointer:
            for stamp, step in enumerate([1, 2, 2], 1):
                restamp(state, stamp)
                checkpointer.save(step)
                checkpointer.wait()
                durable("new/run", stamp)
                checkpointer.close()
                if mirror:
                    durable("mirror", stamp)
            checkpointer.record(2, {"loss": 0.5})
            durable("new/run", 3, {"loss": 0.5})

    return scenario


def one_folder(disk, durable):
    for stamp in (1, 2, 3):
        relight.save(new_state(stamp), disk / "new/run")
        durable("new/run", stamp)


SCENARIOS = {
    "keep one": run_of(keep=1),
    "compressed": run_of(keep=1, background=False, compress=True),
    "incremental and mirrored": run_of(keep=1, incremental=True),
    "one folder": one_folder,
}


class Cuts:
    """Cuts the power after system calls, and whenever something is reported durable."""

    def __init__(self, image, disk, chosen, busy):
        self.image, self.disk, self.chosen, self.busy = image, disk, chosen, busy
        self.promised = {"new/run": (0, {}), "mirror": (0, {})}
        self.made = collections.Counter()
        self.lock = threading.RLock()

    def __call__(self, name, call, args):
        with self.lock:  # the mirror has a thread of its own
            result = call(*args)
            if name in CHANGING and self.chosen():
                self.cut(f"after {name}")
                self.made["after a system call"] += 1
            return result

    def durable(self, place, stamp, metrics=None):
        with self.lock:
            self.promised[place] = (stamp, metrics or {})
            self.cut(f"once stamp {stamp} was durable in {place}")
            self.made["after a promise"] += 1

    def cut(self, when):
        if self.busy:  # another program's fsync commits our names too, but not our data
            with open(self.disk / "log", "ab", buffering=0) as log:
                log.write(b".")
                os.fsync(log.fileno())
        with noting(f"cut {self.made.total() + 1}, {when}"), after_power_cut(self.image) as disk:
            for place, (stamp, metrics) in self.promised.items():
                try:
                    newest = [0, *stamps_in(disk / place)][-1]
                except (relight.CheckpointError, relight.CheckpointWarning) as error:
                    raise LostError(error) from error
                if newest < stamp or (metrics and relight.open(disk / place).metrics != metrics):
                    raise LostError(f"{place} came back with stamp {newest}")


class LostError(AssertionError):
    pass


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_power_cut_loses_nothing_that_was_durable(tmp_path, scale, name, busy):
    # After every call in a whole campaign. A short one takes every tenth, where chance might take none.
    stride = 20 // scale(20)
    calls = itertools.count(random.Random(f"{name} {busy}").randrange(stride))
    with new_disk(tmp_path) as (image, disk):
        cuts = Cuts(image, disk, lambda: next(calls) % stride == 0, busy)
        with intercepted(cuts):
            SCENARIOS[name](disk, cuts.durable)
    report(f"power cuts, {name}, {'busy' if busy else 'idle'} disk", {"survived": cuts.made.total()})
    assert cuts.made["after a system call"] >= 2, "the power was hardly ever cut in the middle of a save"
    assert cuts.made["after a promise"] >= 3
    assert cuts.promised["new/run"][0] == 3


FORGOTTEN = {
    "data": lambda path, last: path.endswith(".safetensors"),
    "index": lambda path, last: "/index-" in path,
    "root": lambda path, last: "/checkpoint.json" in path,
    "folder": lambda path, last: os.path.isdir(path) and last == "replace",
}


@pytest.mark.parametrize("what", FORGOTTEN)
def test_the_campaign_fails_when_an_fsync_is_taken_out(tmp_path, what):
    calls = [None]

    def forgetful(name, call, args):
        if name != "fsync" or not FORGOTTEN[what](path_of(args[0]), calls[-1]):
            calls.extend({name} & CHANGING)
            return call(*args)
        return None

    with new_disk(tmp_path) as (image, disk), intercepted(forgetful), pytest.raises(LostError):
        one_folder(disk, Cuts(image, disk, None, busy=False).durable)
