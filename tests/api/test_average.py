import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support.folders import stamped_run
from support.layouts import build, train
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from typer.testing import CliRunner

import relight
from relight._cli.app import app


def tied_model(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1500, 1500), nn.BatchNorm1d(3), nn.Linear(1500, 1500)).to(dtype)
    model[2].weight = model[0].weight
    model[1].num_batches_tracked.fill_(seed)
    return model


@pytest.mark.parametrize(("dtype", "weights"), [(torch.float32, None), (torch.bfloat16, [1, 0.5, 2.5])])
def test_the_mean_of_three_formats_is_summed_in_float64(tmp_path, dtype, weights):
    models = [tied_model(seed, dtype) for seed in (1, 2, 3)]
    paths = [tmp_path / name for name in ("one.pt", "two.safetensors", "three")]
    torch.save({"model": models[0].state_dict()}, paths[0])
    safetensors.torch.save_model(models[1], paths[1])
    relight.save({"model": models[2], "other": 1}, paths[2], step=30, config={"width": 3})
    converted = relight.average(iter(paths), tmp_path / "mean", weights=weights)

    relight.restore({"model": (mean := tied_model(9, dtype))}, converted.path)
    factors = weights or [1, 1, 1]
    for key, value in mean.state_dict().items():
        terms = [model.state_dict()[key] for model in models]
        expected = sum(term.double() * factor for term, factor in zip(terms, factors, strict=True)) / sum(factors)
        assert torch.equal(value, expected.to(dtype) if value.is_floating_point() else terms[-1]), key
    opened = relight.open(converted.path)
    assert (opened.step, opened.config, opened.components) == (30, {"width": 3}, ["model"])


def test_a_sharded_checkpoint_averages_with_a_plain_one_into_a_bucket(ranks, tmp_path, bucket):
    ranks.run(2, lambda: relight.save(train(build("fsdp2")), tmp_path / "sharded"))
    relight.save(build("plain", seed=5), tmp_path / "plain")
    relight.average([tmp_path / "sharded", tmp_path / "plain"], bucket)
    first, second = (relight.load(tmp_path / name, rank=0)["model"] for name in ("sharded", "plain"))
    for key, value in relight.load(bucket)["model"].items():
        assert torch.equal(value, ((first[key].double() + second[key].double()) / 2).to(value.dtype))


def test_complex_empty_and_scalar_tensors_are_averaged(tmp_path):
    def tensors(n):
        return {"scalar": torch.tensor(n), "empty": torch.ones(0, 2), "complex": torch.full((3,), n * 1j)}

    for n in (1.0, 2.0):
        relight.save({"model": tensors(n)}, tmp_path / str(n))
    mean = relight.load(relight.average([tmp_path / "1.0", tmp_path / "2.0"], tmp_path / "mean").path)["model"]
    assert all(torch.equal(mean[key], value) for key, value in tensors(1.5).items())


def test_an_evaluator_may_average_in_inference_mode(tmp_path):
    relight.save({"model": {"a": torch.ones(2), "b": torch.ones(9_000_000)}}, tmp_path / "one")  # for two threads
    with torch.inference_mode():
        relight.average([tmp_path / "one"] * 2, tmp_path / "mean")
    assert relight.load(tmp_path / "mean")["model"]["b"].all()


def test_tensors_that_share_a_path_are_refused(tmp_path):
    relight.save({"model": {1: torch.ones(2), "1": torch.zeros(2)}}, tmp_path / "one")
    with pytest.raises(relight.UnsupportedValueError, match="Two tensors have the path model/1"):
        relight.average([tmp_path / "one"] * 2, tmp_path / "mean")


@pytest.mark.parametrize("save", [torch.save, relight.save])
def test_an_array_that_is_not_averaged_is_named(tmp_path, save):
    save({"model": {"w": torch.ones(2), "array": np.ones(2, ">f4"), "counts": np.arange(2)}}, tmp_path / "one.pt")
    with pytest.warns(relight.CheckpointWarning, match=r"not averaged.*: model/array\.$"):
        assert relight.average([tmp_path / "one.pt"] * 2, tmp_path / "mean").notes


def test_a_pickled_tensor_subclass_is_not_averaged_part_by_part(tmp_path):
    weight = TwoTensor(torch.ones(2), torch.ones(2))
    torch.save({"model": {"w": weight}}, tmp_path / "one.pt")
    with pytest.raises(relight.UnsupportedValueError, match=r"model/w is a pickled .*TwoTensor"):
        relight.average([tmp_path / "one.pt"] * 2, tmp_path / "mean")


def test_a_component_with_nothing_to_average_is_named(tmp_path):
    relight.save({"model": {"counts": torch.arange(2)}}, tmp_path / "one")
    with pytest.warns(relight.CheckpointWarning, match="nothing was averaged"):
        relight.average([tmp_path / "one"] * 2, tmp_path / "mean")


def test_parts_that_do_not_match_are_listed_and_nothing_is_written(tmp_path):
    relight.save({"model": {"a": torch.ones(2), "b": torch.ones(2), "c": torch.ones(2)}}, tmp_path / "one")
    relight.save({"model": {"a": torch.ones(3), "b": torch.ones(2).half(), "d": torch.ones(2)}}, tmp_path / "two")
    with pytest.raises(relight.StateMismatchError) as raised:
        relight.average([tmp_path / "one", tmp_path / "two"], tmp_path / "mean")
    assert [line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:]] == [f"model/{k}" for k in "abcd"]
    assert not (tmp_path / "mean").exists()


@pytest.mark.parametrize(
    "weights", [[1], [1, -1], [1, float("nan")], ["1", "2"], [1e308] * 2, {1: 0.5, 2: 0.5}, 0.5, torch.ones(2, 2)]
)
def test_wrong_weights_are_refused(tmp_path, weights):
    stamped_run(tmp_path / "run", [1, 2])
    with pytest.raises(ValueError, match="weights"):
        relight.average(relight.list_checkpoints(tmp_path / "run"), tmp_path / "mean", weights=weights, component="w")


def test_the_command_takes_the_last_the_best_or_paths(tmp_path, monkeypatch):
    def mean_of(*arguments):
        done = CliRunner().invoke(app, ["average", *arguments, "--component", "w", "--json"])
        return relight.load(json.loads(done.stdout)["path"])["w"][0] if done.exit_code == 0 else done.stderr

    monkeypatch.chdir(tmp_path)
    stamped_run("run", {1: 0.1, 2: 0.9, 4: 0.2, 8: 0.5})
    assert mean_of("run", "last", "--last", "2") == 6
    assert mean_of("run", "best", "--best", "loss:min:2") == 2.5
    assert mean_of("run/step-00000002", "run", "paths") == 5
    assert "holds a checkpoint" in mean_of("run", "last", "--last", "2")
    assert "has 4 checkpoints of 'w', and not 5" in mean_of("run", "more", "--last", "5")
    assert "--last" in mean_of("run", "out")
