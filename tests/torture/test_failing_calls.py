"""Each system call of an operation fails in turn, in each way; and a real disk fills up."""

import collections
import contextlib
import errno
import os
import random
import shutil
import stat
import warnings

import psutil
import pytest
from support.campaigns import noting, report
from support.disks import fill, new_disk
from support.stamped import debris_in, new_state, restamp, stamp_of, stamps_in
from support.syscalls import intercepted

import relight
from relight._storage import system_calls

pytestmark = pytest.mark.timeout(3600)

TAKING_SPACE = {"fsync", "link", "makedirs", "posix_fallocate", "pwrite", "replace", "write"}


class Fault:
    """Lets `first` calls through. What happens then is a subclass's `strike`."""

    def __init__(self, first):
        self.first, self.calls = first, []

    def __call__(self, name, call, args):
        self.calls.append(name)
        return call(*args) if len(self.calls) <= self.first else self.strike(name, call, args)

    @staticmethod
    def applies_to(name):
        return True

    @staticmethod
    def fail(code, name, call, args):
        if name == "close":  # which frees the descriptor even when it fails
            call(*args)
        if name == "fsync" and stat.S_ISREG(os.fstat(args[0]).st_mode):  # the pages that failed are dropped
            os.pwrite(args[0], bytes(os.fstat(args[0]).st_size), 0)
        raise OSError(code, os.strerror(code))


class FullDisk(Fault):
    @staticmethod
    def applies_to(name):
        return name in TAKING_SPACE or name == "open"

    def strike(self, name, call, args):
        creates = name == "open" and args[1] & os.O_CREAT and not os.path.exists(args[0])
        return self.fail(errno.ENOSPC, name, call, args) if creates or name in TAKING_SPACE else call(*args)


class DeadDisk(Fault):
    def strike(self, name, call, args):
        self.fail(errno.EIO, name, call, args)


class BadCall(Fault):
    """One call fails however often it is tried again, and the rest work."""

    def strike(self, name, call, args):
        return self.fail(errno.EIO, name, call, args) if set(self.calls[self.first :]) == {name} else call(*args)


class Hiccup(Fault):
    """A second fsync would report success, as on Linux."""

    def strike(self, name, call, args):
        return self.fail(errno.EIO, name, call, args) if len(self.calls) == self.first + 1 else call(*args)


class ShortTransfers(Fault):
    @staticmethod
    def applies_to(name):
        return name in ("pwrite", "write", "preadv")

    def strike(self, name, call, args):
        if not self.applies_to(name):
            return call(*args)
        data = args[1][0] if name == "preadv" else args[1]
        part = data[: len(data) // 2 + 1]
        return call(args[0], [part] if name == "preadv" else part, *args[2:])


# An operation gives the folder to look at, and what to do under the fault. It starts from a run that has stamps 1
# and 2 at steps 1 and 2, and tries to make 3 the newest.


def saving(step, **options):
    @contextlib.contextmanager
    def operation(run):
        state = new_state()
        with relight.Checkpointer(run, state, **options) as checkpointer:
            checkpointer.resume()
            restamp(state, 3)
            yield run, lambda: (checkpointer.save(step), checkpointer.wait())

    return operation


@contextlib.contextmanager
def one_folder(run):
    yield run / "step-00000002", lambda: relight.save(new_state(3), run / "step-00000002")


@contextlib.contextmanager
def recording(run):
    def record():
        checkpointer.record(2, {"loss": 0.5})
        assert relight.open(run).metrics == {"loss": 0.5}

    with relight.Checkpointer(run, new_state(), keep=1) as checkpointer:
        checkpointer.resume()
        yield run, record


@contextlib.contextmanager
def resuming(run):
    def resume():
        state = new_state()
        with relight.Checkpointer(run, state) as checkpointer:
            assert checkpointer.resume().step == stamp_of(state) == 2  # a failing disk is no reason to go back

    yield run, resume


OPERATIONS = {
    "save": (saving(3), 3),
    "overwrite": (saving(2, background=False, compress=True), 3),
    "prune": (saving(3, keep=1, incremental=True), 3),
    "relight.save": (one_folder, 3),
    "record": (recording, 2),
    "resume": (resuming, 2),
}


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    run, state = tmp_path_factory.mktemp("run"), new_state()
    with relight.Checkpointer(run, state) as checkpointer:
        for step in (1, 2):
            restamp(state, step)
            checkpointer.save(step)
    return run


class TwoRetries:
    pauses = 0

    def pause(self, patience):
        self.pauses += 1
        return self.pauses <= 2


def attempt(act):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            act()
        except relight.StorageError:
            return "raised"
    return "warned" if caught else "done"


def trial(operation, wanted, fault, run):
    descriptors = psutil.Process().num_fds()
    with operation(run) as (place, act):
        with intercepted(fault):
            outcome = attempt(act)
        newest = stamps_in(run)[-1]
        assert newest == wanted or (outcome == "raised" and newest == 2)
        assert outcome == "done" or not isinstance(fault, ShortTransfers)
        if isinstance(fault, FullDisk) and outcome == "raised" and newest != wanted:
            assert not debris_in(run)
        # The same objects work again once the disk does.
        assert attempt(act) == "done"
    assert stamps_in(place)[-1] == wanted and (wanted == 2 or not debris_in(run))
    assert psutil.Process().num_fds() <= descriptors
    return outcome


@pytest.mark.parametrize("name", OPERATIONS)
def test_failing_call_loses_nothing_and_the_next_try_works(tmp_path, monkeypatch, scale, two_steps, name):
    monkeypatch.setattr(system_calls, "Backoff", TwoRetries)
    run, counts = tmp_path / "run", collections.Counter()

    def try_with(fault):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(two_steps, run)
        return trial(*OPERATIONS[name], fault, run)

    sound = Fault(first=1 << 30)
    assert try_with(sound) == "done"
    for kind in (FullDisk, DeadDisk, BadCall, Hiccup, ShortTransfers):
        places = [at for at, call in enumerate(sound.calls) if kind.applies_to(call)]
        for at in random.Random(f"{name} {kind.__name__}").sample(places, min(len(places), scale(len(places)))):
            with noting(f"{kind.__name__} at call {at}, {sound.calls[at]}"):
                counts[try_with(kind(at))] += 1
    report(f"{counts.total()} failures over the {len(sound.calls)} calls of {name}", counts)


@pytest.mark.parametrize("options", [{}, {"background": False, "compress": True}, {"incremental": True}], ids=str)
def test_real_full_disk_keeps_previous_checkpoint(tmp_path, scale, options):
    rng, counts, state = random.Random(str(options)), collections.Counter(), new_state(1)
    with new_disk(tmp_path) as (_, disk), relight.Checkpointer(disk / "run", state, keep=1, **options) as checkpointer:

        def save():
            checkpointer.save(step)
            checkpointer.wait()

        step = 1
        save()
        size = sum(file.stat().st_size for file in disk.rglob("*") if file.is_file())
        for stamp in range(2, 2 + scale(50)):
            # The last files to be written are small, so half of the tries leave about enough.
            room = 0 if stamp == 2 else rng.choice([rng.randrange(size), size + rng.randrange(-8000, 16_000)])
            ballast = fill(disk, leaving=room)
            checkpointer.close()
            assert checkpointer.resume().step == step  # a run on a full disk can start
            restamp(state, stamp)
            step += rng.randrange(2)
            counts[outcome := attempt(save)] += 1
            assert stamps_in(disk / "run") == [stamp - (outcome == "raised")] and not debris_in(disk / "run")
            ballast.unlink()
            save()
            assert stamps_in(disk / "run") == [stamp]
    report(f"{counts.total()} saves to a nearly full disk, {options}", counts)
    assert counts["raised"]
