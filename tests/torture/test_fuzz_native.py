"""Our own files, mutated and with their checksums made right again, either load or raise a `CheckpointError`."""

import base64
import collections
import contextlib
import copy
import json
import os
import random
import shutil

import pytest
import torch
from support import specimens
from support.campaigns import NUMBERS, mutate_bytes, noting, outcome, report
from support.specimens import files_in, make_run
from support.syscalls import intercepted

import relight
from relight._base import tree_codec
from relight._base.checksums import digest
from relight._base.tree import MAX_DEPTH
from relight._native import schema
from relight._state import values
from relight._storage import LOCK
from relight._torch import generators

pytestmark = [pytest.mark.timeout(3600), pytest.mark.filterwarnings("ignore::UserWarning")]

SPECIMENS = {
    "training": (specimens.training, 750),
    "values": (specimens.values, 1000),
    "compressed": (specimens.compressible, 500),
    "sharded": (specimens.sharded, 750),
}
WORDS = [
    *tree_codec._DECODERS,
    *values._BUILDERS,
    "tensor",
    "own",
    "nan",
    "int64",
    "qint8",
    "bits8",
    "meta",
    "cuda",
    "O",
]
ODD = [None, True, -1, -(2**63), 0.5, 1e308, "", "\0", "../x", "/", [], {}, [[]], ["list"], ["tuple"], *NUMBERS]


class Forgery:
    """A checkpoint's files as JSON and bytes, to be changed and written back with checksums that match."""

    def __init__(self, folder):
        self.folder = folder
        self.files = {file.name: file.read_bytes() for file in files_in(folder)}
        self.documents = {name: json.loads(data) for name, data in self.files.items() if name.endswith(".json")}
        del self.documents[schema.ROOT]["checksum"]

    def write(self, name, data):
        """Returns the files that changed."""
        written = {name: data}
        if not name.endswith(".json"):
            index = schema.index_name(schema.attempt_of(name), int(name.split("-")[2]))
            document = copy.deepcopy(self.documents[index])
            _describe(next(file for file in document["files"] if file["name"] == name), data)
            written[name := index] = data = encode(document)
        if name != schema.ROOT:
            root, writer = copy.deepcopy(self.documents[schema.ROOT]), name.removesuffix(".json").split("-")[2]
            (root if writer == "layout" else root["indexes"])[writer] = [len(data), digest(data).hex()]
            data = encode(root)
        written[schema.ROOT] = schema._seal(data[:-1])
        for name, data in written.items():
            (self.folder / name).write_bytes(data)
        return written

    @contextlib.contextmanager
    def holding(self, name, data):
        written = self.write(name, data)
        yield
        for name in written:
            (self.folder / name).write_bytes(self.files[name])


def _describe(file, data):
    checksum = base64.b64encode(digest(data)).decode()
    if "frames" in file:
        file["frames"][0][1::2] = len(data), checksum
    else:
        file.update(size=len(data), digests=checksum)


def encode(document):
    return json.dumps(document, separators=(",", ":")).encode()


def places_in(value):
    """Each (container, key) of a JSON document."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys[:24]:  # or a generator's 625 words would get most of the mutations
        yield value, key
        yield from places_in(value[key])


def mutate_json(document, rng):
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(places_in(document)) or [(document, "")]
        container, key = rng.choice(places)
        old = container[key] if key != "" else None
        others = [inside[at] for inside, at in places if at != ""]
        alike = [value for value in others if type(value) is type(old)]
        near = old + rng.choice([-1, 1, old]) if type(old) is int else rng.choice(WORDS)
        choices = [rng.choice(ODD), rng.choice(others or ODD), rng.choice(alike or ODD), rng.choice(alike or ODD), near]
        new, action = copy.deepcopy(rng.choice(choices)), rng.random()
        if action < 0.1 and key != "":
            del container[key]
        elif action < 0.15 and isinstance(container, list):
            container.insert(key, new)
        elif action < 0.15:
            container[rng.choice([*WORDS, "0", "1", "7"])] = container.pop(key, new)
        else:
            container[key] = nested(old, rng.choice([1, 50, 150, 290])) if action < 0.18 else new
    return encode(document)


def nested(value, depth):
    return value if depth == 0 else nested(["list", value], depth - 1)


@contextlib.contextmanager
def staying_inside(folder):
    def check(name, call, args):
        if name == "open" and not os.path.isdir(args[0]):
            assert os.path.dirname(args[0]) == str(folder) or args[0] == str(folder.parent / LOCK), args
        return call(*args)

    with intercepted(check):
        yield


@pytest.fixture(autouse=True)
def _own_generators():
    states = generators.capture()
    yield
    generators.restore(states)


def read_each(folder):
    checkpoint = relight.open(folder)
    repr((checkpoint, checkpoint.config, checkpoint.metrics, relight.list_checkpoints(folder.parent)))
    for name in checkpoint.components:
        checkpoint.read(name)


def resume(folder, state):
    with relight.Checkpointer(folder.parent, state, config={"lr": 0.2}, incremental=True) as checkpointer:
        checkpointer.resume()
        checkpointer.best("loss")


@pytest.mark.parametrize("name", SPECIMENS)
def test_mutated_checkpoint_loads_or_is_refused(tmp_path, scale, ranks, name):
    build, trials = SPECIMENS[name]
    folder = make_run(build, tmp_path / "run", ranks)
    shutil.rmtree(tmp_path / "run/step-00000001")
    forgery, counts = Forgery(folder), collections.Counter()
    actions = [
        lambda: read_each(folder),
        lambda: relight.load(folder, rank=rng.choice([None, 0])),
        lambda: relight.open(folder).verify(),
        lambda: relight.restore(build(0), folder, strict=False, rng=True),
        lambda: resume(folder, build(0)),
    ]
    rng = random.Random(name)
    for file, data in forgery.files.items():  # the forging itself does no harm
        with forgery.holding(file, encode(forgery.documents[file]) if file in forgery.documents else data):
            assert [outcome(action) for action in actions[1:3]] == ["loaded"] * 2
    weights = [1 if file not in forgery.documents else 3 if file == schema.ROOT else 12 for file in forgery.files]
    for seed in range(scale(trials)):
        rng = random.Random(f"{name} {seed}")
        [file] = rng.choices(list(forgery.files), None if name == "compressed" else weights)
        if file in forgery.documents and rng.random() < 0.9:
            data = mutate_json(forgery.documents[file], rng)
        elif file in forgery.documents:
            data = mutate_bytes(encode(forgery.documents[file]), rng)
        else:  # a frame's lengths and headers are at its front
            data, front = forgery.files[file], rng.choice([24, None, None])
            data = mutate_bytes(data[:front], rng) + data[len(data[:front]) :]
        with noting(f"seed {seed}, {folder / file}"), forgery.holding(file, data), staying_inside(folder):
            counts.update(outcome(action) for action in actions)
    report(f"{scale(trials)} mutations of ours, {name}", counts)
    assert counts["loaded"] and counts["refused"]


@pytest.fixture
def small(tmp_path):
    relight.save({"value": torch.ones(3)}, tmp_path / "checkpoint")
    forgery = Forgery(tmp_path / "checkpoint")
    return forgery, *next((name, index) for name, index in forgery.documents.items() if name != schema.ROOT)


@pytest.mark.parametrize("way", ["../{name}", "{outside}/{name}", "inner/../../{name}", "{name}/../../{name}"])
def test_a_path_in_an_index_never_leads_outside(tmp_path, small, way):
    forgery, name, index = small
    [file] = index["files"]
    (forgery.folder / file["name"]).rename(tmp_path / file["name"])
    for inner in ("inner", file["name"]):
        (forgery.folder / inner).mkdir()
    file["name"] = way.format(name=file["name"], outside=tmp_path)
    assert (forgery.folder / file["name"]).is_file()
    forgery.write(name, encode(index))
    with pytest.raises(relight.CorruptCheckpointError, match="malformed"):
        relight.load(forgery.folder)


EXCESSES = {
    **{f"nested {n} deep": b'["list",' * n + b"0" + b"]" * n for n in (2 * MAX_DEPTH + 1, 3 * MAX_DEPTH, 400, 10**6)},
    "a tensor of 100 GB": b'["tensor","value","float32",[25000000000],"cpu"]',
    "many dimensions": b'["tensor","value","float32",%s,"cpu"]' % encode([1] * 1000),
    "a long number": b"9" * 100_000,
    "a huge array of nothing": b'["node","npscalar","void",["bytes",""],{"dtype":"V0","shape":["tuple",%d]}]' % 2**40,
    "a huge range as a shape": b'["node","ndarray","a",["list"],{"dtype":"|O","shape":["range",0,%d,1]}]' % 2**40,
    "a huge range as fields": b'["node","namedtuple","a",["range",0,%d,1],{}]' % 2**40,
    "a huge range as items": b'["node","ndarray","a",["range",0,%d,1],{"dtype":"|O","shape":["tuple",1]}]' % 2**40,
    "a huge range as a dtype": b'["node","npdtype","a",["range",0,%d,1],{}]' % 2**40,
    "a huge range as tensors": b'["node","nested","a",["range",0,%d,1],{"dtype":["dtype","float32"]}]' % 2**40,
    "a number as bytes": b'["bytearray",%d]' % 2**40,
}


@pytest.mark.parametrize("excess", EXCESSES)
def test_a_tree_that_asks_too_much_is_bounded(small, excess):
    forgery, name, index = small
    index["trees"]["value"] = "HERE"
    forgery.write(name, encode(index).replace(b'"HERE"', EXCESSES[excess]))
    outcomes = {
        outcome(lambda: relight.load(forgery.folder)),
        outcome(lambda: relight.restore({"value": None}, forgery.folder)),
    }
    assert "refused" in outcomes
