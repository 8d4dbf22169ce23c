"""Flipped bits and cut, swapped and missing files: no wrong value is ever given."""

import collections
import contextlib
import random

import pytest
import torch
from support import specimens
from support.campaigns import noting, outcome, report
from support.specimens import files_in, make_run
from support.training import assert_same, assert_same_state, trained_state

import relight
from relight._base.checksums import BLOCK_SIZE

pytestmark = [pytest.mark.timeout(3600), pytest.mark.filterwarnings("ignore::relight.CheckpointWarning")]


def plain(seed):
    return trained_state(seed) | {"history": [seed, 0.5, "text"]}


def several_blocks(seed):
    return {"large": torch.randn(BLOCK_SIZE // 2 + 1000, generator=torch.Generator().manual_seed(seed))}


SPECIMENS = {
    "plain": (plain, 3400),
    "compressed": (specimens.compressible, 3200),
    "sharded": (specimens.sharded, 3200),
    "several blocks": (several_blocks, 200),
}


# A harm gives the new content of each file that it touches, or None to delete it. `earlier` is the same file of the
# step before.


def flip(file, data, rng, **_):
    changed = bytearray(data)
    changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return {file: changed}


def cut(file, data, rng, **_):
    return {file: data[: rng.choice([0, len(data) - 1, rng.randrange(len(data))])]}


def extend(file, data, rng, **_):
    return {file: data + rng.choice([b"\n", bytes(4096), data])}


def zero_sector(file, data, rng, **_):
    at = rng.randrange(len(data)) // 512 * 512
    return {file: data[:at] + bytes(len(data[at : at + 512])) + data[at + 512 :]}


def swap_parts(file, data, **_):
    size = min(BLOCK_SIZE, len(data) // 2)
    return {file: data[size : 2 * size] + data[:size] + data[2 * size :]}


def swap_files(file, data, rng, files, **_):
    other = rng.choice([other for other in files if other != file])
    return {file: files[other], other: data}


def stale(file, earlier, **_):
    return {file: earlier.read_bytes()}


def remove(file, **_):
    return {file: None}


HARMS = [flip] * 7 + [cut, extend, zero_sector, swap_parts, swap_files, stale, remove]


@contextlib.contextmanager
def harmed(files, changes):
    for file, data in changes.items():
        file.unlink() if data is None else file.write_bytes(data)
    yield
    for file in changes:
        file.write_bytes(files[file])


@pytest.mark.parametrize("name", SPECIMENS)
def test_damage_never_gives_a_wrong_value(tmp_path, scale, ranks, name):
    build, trials = SPECIMENS[name]
    newest = make_run(build, tmp_path, ranks)
    earlier = dict(zip(files_in(newest), files_in(tmp_path / "step-00000001"), strict=True))
    files = {file: file.read_bytes() for file in earlier}
    stored, live, expected = relight.load(newest), build(0), {1: build(1), 2: build(2)}
    for step, state in expected.items():
        relight.restore(state, tmp_path / f"step-{step:08d}")

    def resume():
        # Without its root a folder is a save that never ended, which a later save would clear. None is made here.
        with relight.Checkpointer(tmp_path, live) as checkpointer:
            step = checkpointer.resume().step
        assert_same_state(live, expected[step])
        return f"resumed step {step}"

    rng, counts = random.Random(name), collections.Counter()
    while counts["trials"] < scale(trials):
        file, harm = rng.choice(list(files)), rng.choice(HARMS)
        changes = harm(file=file, data=files[file], rng=rng, files=files, earlier=earlier[file])
        if all(files[file] == data for file, data in changes.items()):
            continue
        counts["trials"] += 1
        with noting(f"trial {counts['trials']}: {harm.__name__} {file.name}"), harmed(files, changes):
            counts[outcome(lambda: assert_same(relight.load(newest), stored))] += 1
            assert outcome(lambda: relight.open(newest).verify()) == "refused"
            if counts["trials"] % 4 == 0:
                counts[resume()] += 1
    report(f"damage, {name}", counts)
    assert counts["refused"]
