"""Checkpoints that the real tools wrote, converted to every format."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support.converting import FORMATS, NAMES, convert, through_ours

import relight

CASES = sorted(path.parent.name for path in Path(__file__).resolve().parents[4].glob("shared/corpus/*/expected.json"))


@pytest.fixture(params=CASES or ["none"])
def case(request, shared):
    folder = shared / "corpus" / request.param
    return relight.open(folder / json.loads((folder / "expected.json").read_text())["path"])


def exact(value):
    """Something that `==` compares bit for bit."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
        return value.dtype, value.layout, value.shape, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict | argparse.Namespace):
        return {key: exact(child) for key, child in (value if isinstance(value, dict) else vars(value)).items()}
    if isinstance(value, list | tuple):
        return [exact(child) for child in value]
    return value.name if isinstance(value, relight.Opaque) else "nan" if value != value else value


def in_order(optimizer):
    groups = optimizer["param_groups"]
    states = [optimizer["state"].get(key) for group in groups for key in group["params"]]
    return exact([states, [group | {"params": len(group["params"])} for group in groups]])


def test_every_format_gives_back_what_it_holds(case, tmp_path):
    for to in FORMATS:
        needs_model = to in ("accelerate", "timm", "fairseq", "lightning")
        if "model" not in case.components and (needs_model or to == "safetensors"):
            continue
        counts = {"step": case.step or 0, "epoch": case.epoch or 0} if needs_model else {}
        notes = " ".join(convert(case, tmp_path / to, to, **counts, **NAMES.get(to, {})).notes)
        copy = relight.open(tmp_path / to)
        copy.verify()
        assert copy.format == to
        if "model" in case.components:
            model = case.read("model")
            held = {name: value for name, value in model.items() if to != "safetensors" or name in copy.read("model")}
            assert exact(copy.read("model")) == exact(held)
            assert all(name in notes for name in model.keys() - held.keys())
        if "optimizer" in case.components and to != "safetensors":
            assert in_order(copy.read("optimizer")) == in_order(case.read("optimizer"))
        for fact, lacking in {"step": ("timm",), "epoch": ()}.items():
            if to not in ("safetensors", "accelerate", *lacking):
                assert getattr(copy, fact) == counts.get(fact, getattr(case, fact)), (to, fact)
            elif getattr(case, fact) is not None:
                assert fact in notes


def test_a_round_trip_through_ours_loses_nothing(case, tmp_path):
    is_folder = case.format == "safetensors" and Path(case.path).is_dir()
    if is_folder:
        (tmp_path / "back").mkdir()
    report = through_ours(case, tmp_path / "back", case.format)
    back = relight.open(tmp_path / "back")
    assert (back.format, back.epoch, exact(back.config)) == (case.format, case.epoch, exact(case.config))
    if case.format == "timm" and case.read("version" if "version" in case.components else "epoch") == 3:
        assert case.step is None or "step" in " ".join(report.notes)
    else:
        assert back.step == case.step
    restated = {"timm": {"version", "epoch"}, "lightning": {"hparams_type", "hyper_parameters"}}.get(case.format, set())
    for name in set(case.components) - restated:
        assert exact(back.read(name)) == exact(case.read(name)), name
    if case.format in ("torch", "dcp") and not isinstance(relight.load(case), relight.Opaque):
        assert exact(relight.load(back)) == exact(relight.load(case))
