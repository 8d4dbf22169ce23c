"""Mutated checkpoints of other tools either load or raise a `CheckpointError`, in bounded memory and time."""

import argparse
import collections
import json
import pickletools
import random
import zipfile
from pathlib import Path

import numpy as np
import omegaconf
import pytest
import safetensors.torch
import torch
from support.campaigns import NUMBERS, mutate_bytes, noting, outcome, report
from support.foreign import assert_same, read_everything, rezip, save_dcp, states, trained

import relight


def assorted():
    values = torch.randn(4, 4)
    return {
        **states(trained()),
        "step": torch.tensor(3),
        "views": [values.t(), values[1], values[:1].expand(3, 4), torch.nn.Parameter(values), values.to(torch.uint16)],
        "special": [values.to_sparse(), values.to_sparse_csr(), torch.quantize_per_tensor(values, 0.1, 0, torch.qint8)],
        "numpy": [np.arange(3), np.float32(1), np.array(["a"])],
        "python": [{1, 2}, range(3), b"\xff", Path("a"), collections.deque([1]), argparse.Namespace(a=1), 2j],
        "config": omegaconf.OmegaConf.create({"a": [1], "b": {"c": None}}),
    }


def tool_files():
    model, optimizer, scheduler = states(trained()).values()
    progress = {"epoch_progress": {"current": {"started": 2, "processed": 1}}}
    return {
        "timm": {"epoch": 1, "arch": "a", "version": 2, "state_dict": model, "optimizer": optimizer, "metric": 0.5},
        "fairseq": {
            "model": model,
            "optimizer_history": [{"num_updates": 3, "lr_scheduler_state": {}}],
            "extra_state": {"train_iterator": {"epoch": 2}, "ema": model},
        },
        "lightning": {
            "pytorch-lightning_version": "2",
            "state_dict": model,
            "loops": {"fit_loop": progress},
            "optimizer_states": [optimizer],
            "lr_schedulers": [scheduler],
        },
    }


def write_deflated(path):
    torch.save(assorted(), path)
    rezip(path, compression=zipfile.ZIP_DEFLATED)


def write_shards(path):
    path.mkdir()
    weights = trained()["model"].state_dict()
    for key in weights:
        safetensors.torch.save_file({key: weights[key]}, path / f"{key}.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in weights}}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))
    (path / "config.json").write_text('{"a": [1, {"b": 2}]}')


def write_accelerate(path):
    path.mkdir()
    model, optimizer, scheduler = states(trained()).values()
    safetensors.torch.save_file(model, path / "model.safetensors")
    torch.save(optimizer, path / "optimizer.bin")
    torch.save(scheduler, path / "scheduler.bin")
    generators = {"step": 1, "numpy_random_seed": np.random.RandomState(0).get_state()}
    torch.save({**generators, "torch_manual_seed": torch.get_rng_state()}, path / "random_states_0.pkl")


WRITERS = {
    "zip": lambda path: torch.save(assorted(), path),
    "protocol-5": lambda path: torch.save(assorted(), path, pickle_protocol=5),
    "deflated": write_deflated,
    "legacy": lambda path: torch.save(assorted(), path, _use_new_zipfile_serialization=False),
    "objects": lambda path: torch.save(trained(), path),
    **{tool: lambda path, tool=tool: torch.save(tool_files()[tool], path) for tool in ("timm", "fairseq", "lightning")},
    "safetensors": lambda path: safetensors.torch.save_file(trained()["model"].state_dict(), path),
    "shards": write_shards,
    "accelerate": write_accelerate,
    "dcp": lambda path: save_dcp({"model": trained()["model"].state_dict(), "a": [{"b": 1}], "step": 3}, path),
}


def mutate_pickle(data, rng):
    """Swaps instructions for others of the same effect on the stack, so that the result usually still parses."""
    found = list(pickletools.genops(data))
    ends = [position for _, _, position in found[1:]] + [len(data)]
    pieces = [data[position:end] for (_, _, position), end in zip(found, ends, strict=True)]
    values = [i for i, (op, _, _) in enumerate(found) if not op.stack_before and op.stack_after and op.name != "MARK"]
    odd = [b"N", b"\x88", b")", b"]", b"}", b"J\xff\xff\xff\xff", b"Fnan\n", b"V\n", *(b"L%d\n" % n for n in NUMBERS)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        index = rng.choice(values)
        similar = [i for i in values if found[i][0] is found[index][0]]
        pieces[index] = rng.choice([rng.choice(odd), pieces[rng.choice(values)], pieces[rng.choice(similar)]])
    return b"".join(pieces)


def mutate_file(file, rng):
    data = file.read_bytes()
    if data.startswith(b"PK") and file.suffix != ".distcp" and rng.random() < 0.75:
        mutate = rng.choice([mutate_bytes, mutate_pickle, mutate_pickle])
        rezip(file, lambda name, record: mutate(record, rng) if name == "data.pkl" else record)  # so its CRC is right
    elif file.name == ".metadata" and rng.random() < 0.7:
        file.write_bytes(mutate_pickle(data, rng))
    else:
        file.write_bytes(mutate_bytes(data, rng))


@pytest.mark.timeout(3600)
@pytest.mark.filterwarnings("ignore::UserWarning", "error::relight.CheckpointWarning")
@pytest.mark.parametrize("kind", WRITERS)
def test_mutated_file_loads_or_is_refused(tmp_path, scale, kind):
    path = tmp_path / "checkpoint"
    WRITERS[kind](path)
    read_everything(path)
    originals = {file: file.read_bytes() for file in (sorted(path.iterdir()) if path.is_dir() else [path])}
    actions = [
        lambda: read_everything(path),
        lambda: relight.open(path).verify(),
        lambda: relight.restore(trained(steps=0), path, strict=False, rng=True),
    ]
    outcomes = collections.Counter()
    for seed in range(scale(1000)):
        rng = random.Random(f"{kind} {seed}")
        file = rng.choice(list(originals))
        mutate_file(file, rng)
        with noting(f"seed {seed}, {file}"):
            outcomes.update(outcome(action) for action in actions)
        file.write_bytes(originals[file])
    report(f"{scale(1000)} mutations of {kind}", outcomes)
    assert outcomes["loaded"] and outcomes["refused"]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["zip", "deflated", "dcp"])
def test_flipped_bit_in_a_zip_never_loads_a_wrong_value(tmp_path, scale, kind):
    saved, path = {"model": trained()["model"].state_dict(), "step": 3}, tmp_path / "checkpoint"
    (save_dcp if kind == "dcp" else torch.save)(saved, path)
    if kind == "deflated":
        rezip(path, compression=zipfile.ZIP_DEFLATED)
    file = path / "__0_0.distcp" if kind == "dcp" else path
    whole, rng, refused = file.read_bytes(), random.Random(kind), 0
    for _ in range(scale(2000)):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        file.write_bytes(data)
        refused += outcome(lambda: assert_same(relight.load(path), saved)) == "refused"
    report(f"flipped bits in {kind}", {"refused": refused, "right values": scale(2000) - refused})
    assert refused
