"""A run whose parameters have become NaN keeps its last healthy checkpoint, and says so."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from support.folders import steps
from support.layouts import build
from torch import nn
from typer.testing import CliRunner

import relight
from relight import Checkpointer
from relight._cli.app import app


def marks(run):
    return [item["non_finite"] for item in json.loads(CliRunner().invoke(app, ["ls", str(run), "--json"]).stdout)]


@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True, "compress": True}], ids=str)
def test_the_newest_healthy_checkpoint_stays_everywhere_and_a_resume_names_it(tmp_path, options):
    local, mirror, model = tmp_path / "local", tmp_path / "mirror", nn.Linear(2, 2)
    options = {"keep": [2, relight.Best("loss")], "mirror": mirror, **options}
    warned = pytest.warns(relight.CheckpointWarning, match=r"non-finite.*model/weight.*Step 3")
    with warned, Checkpointer(local, {"model": model}, **options) as checkpointer:
        for step in range(1, 8):
            model.weight.data.fill_(1 if step < 4 else math.nan)
            checkpointer.save(step, metrics={"loss": {1: 0.5, 4: 0.1}.get(step, 1.0)})
            checkpointer.wait_snapshot()
    assert steps(local) == steps(mirror) == [1, 3, 6, 7]
    assert marks(mirror) == [False, False, True, True]
    assert "non-finite" in CliRunner().invoke(app, ["ls", str(local)]).stdout
    CliRunner().invoke(app, ["prune", str(local), "--keep", "1"])
    assert steps(local) == [3, 7]
    with Checkpointer(local, {"model": model}) as checkpointer:
        with pytest.warns(relight.CheckpointWarning, match=r"resume\(step=3\)"):
            assert "resume(step=3)" in checkpointer.resume().notes[0]
        assert checkpointer.resume(step=3).notes == [] and (model.weight == 1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf, "largest", "lowest"])
def test_one_non_finite_element_is_found_and_the_largest_finite_ones_are_not(tmp_path, dtype, value):
    weight = nn.Parameter(torch.zeros(1_200_000, dtype=dtype))
    weight.data[-1] = {"largest": torch.finfo(dtype).max, "lowest": torch.finfo(dtype).min}.get(value, value)
    relight.save({"small": nn.Linear(2, 2), "weight": weight}, tmp_path)
    assert marks(tmp_path) == [not isinstance(value, str)]


def test_masks_and_a_scalers_overflow_are_no_fault(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model.frozen_mask = nn.Parameter(torch.full((2,), -math.inf), requires_grad=False)
    model.weight.grad = torch.full((2, 2), math.inf)
    with Checkpointer(tmp_path, {"model": model, "best": torch.tensor(math.nan)}, gradients=True) as checkpointer:
        checkpointer.save(1)
    assert marks(tmp_path) == [False]


def test_one_ranks_shard_marks_the_checkpoint(ranks, tmp_path):
    def job():
        for layout in ("fsdp2", "fsdp1"):
            state = build(layout)
            with Checkpointer(tmp_path / layout, state) as checkpointer:
                checkpointer.save(1)
                for parameter in state["model"].parameters() if dist.get_rank() == 1 else ():
                    parameter.data.fill_(math.nan)
                checkpointer.save(2)

    with pytest.warns(relight.CheckpointWarning, match="non-finite"):
        ranks.run(2, job)
    assert marks(tmp_path / "fsdp2") == marks(tmp_path / "fsdp1") == [False, True]
