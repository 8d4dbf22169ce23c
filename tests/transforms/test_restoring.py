"""`transform=` on `restore` and `resume`, in one process."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import zero_model
from support.attention import assert_followed, fuse, new_state, split, tensors_of, train
from support.training import assert_same_state, dicts_of
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import relight

DEEPSPEED = Path(__file__).parents[1] / "foreign" / "deepspeed-saves"


@pytest.fixture
def saved(tmp_path):
    state = train(new_state(fused=False))
    relight.save(state, tmp_path / "saved", step=2)
    return state


def with_adam(model, **options):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), **options)}


def stepped(state):
    sum(weight.float().square().sum() for weight in state["model"].parameters()).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def save_torch(state, path):
    torch.save({"state_dict": state["model"].state_dict(), "optimizer": state["optimizer"].state_dict()}, path)


def save_dcp(state, path, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=options)
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path)


WRITERS = {
    "relight": relight.save,
    "state dicts": lambda state, path: relight.save(dicts_of(state), path),
    "torch": save_torch,
    "dcp": save_dcp,
    "flat dcp": lambda state, path: save_dcp(state, path, flat=True),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("transform", [fuse, split])
def test_weights_and_their_optimizer_state_are_fused_and_split(writer, transform, tmp_path):
    before = train(new_state(fused=transform is split))
    WRITERS[writer](before, tmp_path / "saved")
    after = new_state(fused=transform is fuse, seed=1)
    restored = relight.restore(after, tmp_path / "saved", transform={"model": transform})
    assert_followed(after, before, transform)
    assert not restored.exact and not restored.missing and not restored.unexpected
    train(after, 1)
    assert {step.item() for step in tensors_of(after, "step").values()} == {3}, "each has a counter of its own"


def test_a_tools_own_key_stands_for_its_component_on_either_side(tmp_path):
    before = train(new_state(fused=False))
    save_torch(before, tmp_path / "saved.pt")
    for live_name, transformed in [("state_dict", "model"), ("model", "state_dict"), ("state_dict", "state_dict")]:
        after = new_state(fused=True, seed=1)
        state = {live_name: after["model"], "optimizer": after["optimizer"]}
        relight.restore(state, tmp_path / "saved.pt", transform={transformed: fuse})
        assert_followed(after, before, fuse)


def test_a_transform_that_changes_nothing_is_exact(saved, tmp_path):
    def nothing(weights):
        return {key: value.to(value.dtype)[:].unsqueeze(0).squeeze(0).clone() for key, value in weights.items()}

    for transform in (nothing, lambda weights: weights):
        state = new_state(fused=False, seed=1)
        assert relight.restore(state, tmp_path / "saved", transform={"model": transform}).exact
        assert_same_state(state, saved)


def test_it_runs_on_stored_names_before_rename(saved, tmp_path):
    after = new_state(fused=True, seed=1)
    state = {"net": nn.ModuleDict({"body": after["model"]}), "optimizer": after["optimizer"]}
    relight.restore(
        state, tmp_path / "saved", transform={"model": fuse}, rename={"net": "model", "net/body.": "model/"}
    )
    assert_followed(after, saved, fuse)
    with pytest.raises(relight.StateMismatchError, match=r"no component 'net'.*stored names.*model, optimizer"):
        relight.restore(state, tmp_path / "saved", transform={"net": fuse})


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda w: {"x": w["missing.weight"]}, "KeyError: 'missing.weight'"),
        (lambda w: fuse(w) and None, "has to return"),
        (lambda w: fuse(w) | {"out.weight": w["out.weight"].T}, r"model/out.weight +stored \[12, 2\], live \[2, 12\]"),
        (lambda w: {"x": w["q.weight"].reshape(5, -1)}, "`reshape` failed on q.weight"),
        (lambda w: {"x": torch.cat([w["q.weight"], w["out.weight"]])}, "`cat` failed on q.weight, out.weight"),
        (lambda w: {"x": torch.empty(2, device="meta")}, "x: it is on the meta device"),
    ],
)
def test_a_failure_changes_nothing_and_names_the_key(transform, message, saved, tmp_path):
    state = train(new_state(fused=True, seed=1))
    before = copy.deepcopy(state)
    with pytest.raises(relight.StateMismatchError, match=message):
        relight.restore(state, tmp_path / "saved", transform={"model": transform})
    assert_same_state(state, before)


def test_a_bare_function_is_refused(tmp_path):
    with pytest.raises(TypeError, match="transform must be a dict"):
        relight.restore({}, tmp_path, transform=fuse)


@pytest.mark.parametrize("stays_tied", [True, False])
def test_new_rows_of_tied_weights_have_zero_moments(stays_tied, tmp_path):
    def language_model(tokens, tied):
        model = nn.Sequential(nn.Embedding(tokens, 4), nn.Linear(4, tokens, bias=False))
        if tied:
            model[1].weight = model[0].weight
        return with_adam(model)

    before, after = stepped(language_model(5, True)), language_model(7, stays_tied)
    relight.save(before, tmp_path / "saved")
    rows = torch.randn(2, 4)
    transform = {"model": lambda weights: {key: torch.cat([value, rows]) for key, value in weights.items()}}
    relight.restore(after, tmp_path / "saved", transform=transform)
    old = before["model"][0].weight
    for weight in after["model"].parameters():
        assert torch.equal(weight, torch.cat([old, rows]))
        moments = [before["optimizer"].state[old]["exp_avg"], torch.zeros(2, 4)]
        assert torch.equal(after["optimizer"].state[weight]["exp_avg"], torch.cat(moments))


def test_new_weights_may_be_parameters_or_buffers_and_may_come_from_the_live_model(tmp_path):
    before = stepped(with_adam(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))))
    relight.save(before, tmp_path / "saved")
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.register_buffer("scale", torch.zeros(2))
    after, first = with_adam(model), model[0].weight.detach().clone()

    def new_head(weights):
        return weights | {"1.weight": model[0].weight, "1.bias": torch.ones(2), "scale": torch.ones(2)}

    assert not relight.restore(after, tmp_path / "saved", transform={"model": new_head}).missing
    assert torch.equal(model[1].weight, first) and torch.equal(model.scale, torch.ones(2))
    assert not any(value.any() for value in after["optimizer"].state[model[1].weight].values())
    stepped(after)


def test_state_that_cannot_follow_is_reported_and_starts_anew(tmp_path):
    before = train(new_state(fused=False, optimizer=torch.optim.Adafactor))
    relight.save(before, tmp_path / "factored")
    after = new_state(fused=True, optimizer=torch.optim.Adafactor)
    restored = relight.restore(after, tmp_path / "factored", transform={"model": fuse})
    assert restored.missing == ["optimizer/state/qkv.weight"] and "row_var" in str(restored.notes)
    assert not after["optimizer"].state[after["model"].qkv.weight]
    assert after["optimizer"].state[after["model"].out.weight]["step"] == 2
    train(after)

    before = train(new_state(fused=False))
    before["optimizer"].state[before["model"].k.bias]["step"] += 1
    relight.save(before, tmp_path / "uneven")
    restored = relight.restore(new_state(fused=True), tmp_path / "uneven", transform={"model": fuse})
    assert restored.missing == ["optimizer/state/qkv.bias"] and "different values of step" in str(restored.notes)


def test_moments_follow_a_cast_and_a_transpose(saved, tmp_path):
    def change(weights):
        return {key: (value.T if key == "q.weight" else value).bfloat16() for key, value in weights.items()}

    after = new_state(fused=False, wrap=nn.Module.bfloat16)
    relight.restore(after, tmp_path / "saved", transform={"model": change})
    assert_followed(after, saved, change)
    stepped(after)


def test_groups_stored_by_position_are_told_apart_or_refused(tmp_path):
    def by_kind(parameters, lr):
        parameters = list(parameters)
        groups = [{"params": [p for p in parameters if p.ndim == ndim], "weight_decay": ndim / 10} for ndim in (2, 1)]
        return torch.optim.AdamW(groups, lr)

    before, after = train(new_state(False, by_kind)), new_state(True, by_kind)
    save_torch(before, tmp_path / "kinds.pt")
    relight.restore(after, tmp_path / "kinds.pt", transform={"model": fuse})
    assert_followed(after, before, fuse)

    def backwards(parameters, lr):
        return torch.optim.AdamW(list(parameters)[::-1], lr)

    save_torch(train(new_state(False, backwards)), tmp_path / "backwards.pt")
    with pytest.raises(relight.StateMismatchError, match=r"optimizer +its state can't follow.*k\.bias"):
        relight.restore(new_state(True, backwards), tmp_path / "backwards.pt", transform={"model": fuse})
    relight.restore({"model": after["model"]}, tmp_path / "backwards.pt", transform={"model": fuse})


def test_the_live_optimizer_tells_what_the_checkpoint_cannot(tmp_path):
    def two_of_three():
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        return {"model": model, "optimizer": torch.optim.Adam(model[1:].parameters())}

    before, after = stepped(two_of_three()), two_of_three()
    save_torch(before, tmp_path / "some.pt")
    transform = {"model": lambda weights: weights | {"1.weight": weights["1.weight"].T}}
    with pytest.raises(relight.StateMismatchError, match=r"its state can't follow.*1\.weight"):
        relight.convert(tmp_path / "some.pt", tmp_path / "out", transform=transform)
    relight.restore(after, tmp_path / "some.pt", transform=transform)
    moments = [
        [state["optimizer"].state[layer.weight]["exp_avg"] for layer in state["model"][1:]] for state in (before, after)
    ]
    assert torch.equal(moments[1][0], moments[0][0].T) and torch.equal(moments[1][1], moments[0][1])


def test_twin_models_keep_their_own_optimizers(tmp_path):
    def twins(seed):
        first, second = (new_state(fused=False, seed=seed + number) for number in range(2))
        return first, second, first | {f"{name}_1": value for name, value in second.items()}

    def flip(weights):
        return weights | {"k.weight": weights["k.weight"].T}

    *before, state = twins(0)
    list(map(train, before))
    torch.save(dicts_of(state), tmp_path / "twins.pt")
    *after, state = twins(2)
    relight.restore(state, tmp_path / "twins.pt", transform={"model": flip})
    assert_followed(after[0], before[0], flip)
    assert_followed(after[1], before[1], dict)


@pytest.mark.parametrize("saved", sorted(DEEPSPEED.iterdir()), ids=lambda path: path.name)
def test_deepspeeds_partitions_can_be_transformed(saved):
    def flip(tensors):
        return {key: value.T if key.endswith("first.weight") else value for key, value in tensors.items()}

    run = zero_model.new_run(seed=1)
    relight.restore(run, saved, transform={"model": flip})
    torch.testing.assert_close(zero_model.values_of(run), flip(torch.load(saved / "expected.pt")), rtol=0, atol=0)


@pytest.mark.parametrize("save", [relight.save, lambda state, path: torch.save(dicts_of(state), path)])
def test_an_optimizer_follows_only_its_own_model(save, saved, tmp_path):
    save(saved | {"ema": copy.deepcopy(saved["model"])}, tmp_path / "both")
    state = new_state(fused=False, seed=1) | {"ema": new_state(fused=True)["model"]}
    relight.restore(state, tmp_path / "both", transform={"ema": fuse})
    assert_followed(state, saved, dict)
    assert torch.equal(state["ema"].qkv.weight[:4], saved["model"].q.weight)


def test_an_optimizer_follows_unless_its_own_transform_changes_its_tensors(saved, tmp_path):
    def flip(weights):
        return weights | {"k.weight": weights["k.weight"].T}

    def slow_down(optimizer):
        optimizer["param_groups"][0]["lr"] = 1e-5
        return optimizer

    def flip_by_hand(optimizer):
        moments = optimizer["state"]["k.weight"]
        moments.update(exp_avg=moments["exp_avg"].T, exp_avg_sq=moments["exp_avg_sq"].T)
        return slow_down(optimizer)

    for function in (slow_down, flip_by_hand):
        state = new_state(fused=False, seed=1)
        relight.restore(state, tmp_path / "saved", transform={"model": flip, "optimizer": function})
        assert_followed(state, saved, flip)
        assert state["optimizer"].param_groups[0]["lr"] == 1e-5


def test_one_optimizer_follows_several_models_inside_a_component(tmp_path):
    def pair(fused):
        nets = {name: new_state(fused, seed=seed + fused)["model"] for seed, name in enumerate("ab")}
        return {"nets": nets, "optimizer": torch.optim.Adam(nn.ModuleDict(nets).parameters())}

    before = pair(False)
    stepped({"model": nn.ModuleDict(before["nets"]), "optimizer": before["optimizer"]})
    relight.save(before, tmp_path / "saved")
    for transform in ({"nets/a": fuse, "nets/b": fuse}, {"nets": lambda nets: {k: fuse(v) for k, v in nets.items()}}):
        after = pair(True)
        relight.restore(after, tmp_path / "saved", transform=transform)
        for name in "ab":
            assert_followed(*({"model": s["nets"][name], "optimizer": s["optimizer"]} for s in (after, before)), fuse)


def test_a_resume_moves_pending_gradients_and_frozen_flags(tmp_path):
    before = train(new_state(fused=False))
    before["model"].first.requires_grad_(False)
    before["model"](torch.randn(5, 3)).sum().backward()
    with relight.Checkpointer(tmp_path, before, gradients=True) as checkpointer:
        checkpointer.save(2)
    after = new_state(fused=True, seed=1)
    with relight.Checkpointer(tmp_path, after) as checkpointer, pytest.warns(match="transform of model changed"):
        assert checkpointer.resume(transform={"model": fuse}).step == 2
    gradients = [{name: weight.grad for name, weight in s["model"].named_parameters()} for s in (after, before)]
    torch.testing.assert_close(gradients[0], fuse(gradients[1]), rtol=0, atol=0)
    assert [weight.requires_grad for weight in after["model"].parameters()] == [False] * 2 + [True] * 4


def test_a_fork_transforms_only_its_parent(saved, tmp_path):
    options = {"start_from": tmp_path / "saved", "transform": {"model": fuse}}
    first = new_state(fused=True, seed=1)
    with relight.Checkpointer(tmp_path / "fork", first) as checkpointer:
        with pytest.warns(relight.CheckpointWarning):
            checkpointer.resume(**options)
        assert_followed(first, saved, fuse)
        checkpointer.save(3)
    second = new_state(fused=True, seed=2)
    with relight.Checkpointer(tmp_path / "fork", second) as checkpointer:
        assert checkpointer.resume(**options).exact
    assert_same_state(second, first)
