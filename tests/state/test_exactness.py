"""`.exact` rests on evidence. If it is True, the next steps equal the unbroken run's; and sound code stays True."""

import collections
import dataclasses
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from support import odd_components as odd
from torch import nn, optim
from torch.optim import lr_scheduler

import relight

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")

LAYERS = [nn.Linear, nn.Linear, odd.DriftingBack, odd.DriftingBack, odd.Drifting, odd.halved_by_a_hook]
OPTIMIZERS = [optim.AdamW, optim.RMSprop, odd.Projecting, odd.Wrapping, odd.Sharing, odd.Counting, odd.Forgetful]
SCALES = [odd.Scale, odd.Scale, odd.Scale, odd.CarelessScale]
SCHEDULERS = [lambda o: lr_scheduler.StepLR(o, 2, 0.5), lambda o: lr_scheduler.ExponentialLR(o, 0.9)]
UNSOUND = {odd.Drifting, odd.halved_by_a_hook, odd.Forgetful, odd.CarelessScale}
EVENTS = ["nothing", "freeze", "unfreeze", "add a group"]


def build(layer=nn.Linear, optimizer=optim.AdamW, scale=odd.Scale, scheduler=SCHEDULERS[0], event="nothing"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.1), layer(6, 4))
    model[0].requires_grad_(event != "unfreeze")
    optimizer = optimizer((model[2] if event == "add a group" else model).parameters(), lr=0.05)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler(optimizer), "scale": scale()}


def train(state, steps, event="nothing"):
    model = state["model"]
    for step in steps:
        if step == 1 and event in ("freeze", "unfreeze"):
            model[0].requires_grad_(event == "unfreeze")
        if step == 1 and event == "add a group":
            model.zero_grad()
            state["optimizer"].add_param_group(
                state["optimizer"].param_groups[0] | {"params": [*model[0].parameters()]}
            )
        (model(torch.randn(5, 4)) * state["scale"]()).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return nn.utils.parameters_to_vector(model.parameters())


def resume(folder, stored, live, **options):
    with relight.Checkpointer(folder, stored) as checkpointer:
        checkpointer.save(1)
    with warnings.catch_warnings(action="ignore"), relight.Checkpointer(folder, live) as checkpointer:
        return checkpointer.resume(**options)


@pytest.fixture
def move(tmp_path):
    def move(stored, live, **options):
        relight.save(stored, tmp_path / "c")
        return relight.restore(live, tmp_path / "c", **options)

    return move


def test_a_resume_that_is_called_exact_equals_the_unbroken_run(tmp_path, scale):
    for seed in range(scale(2000)):
        draw = random.Random(seed)
        *parts, event = recipe = [draw.choice(kinds) for kinds in (LAYERS, OPTIMIZERS, SCALES, SCHEDULERS, EVENTS)]
        side = draw.choice(["stored", "stored", "live"])
        stop = draw.randrange(2, 5)
        live = build(*recipe)
        if draw.random() < 0.3:  # A notebook's cell was interrupted in the middle of a step.
            live["model"](torch.randn(5, 4)).sum().backward()
        unbroken = build(*recipe)
        train(unbroken, range(stop), event)
        restored = resume(tmp_path / str(seed), unbroken, live, hyperparameters=side)
        generator = torch.get_rng_state()
        resumed = train(live, range(stop, stop + 3), event)
        torch.set_rng_state(generator)
        is_same = torch.equal(resumed, train(unbroken, range(stop, stop + 3), event))
        assert is_same or not restored.exact, (seed, recipe)
        keeps_other_flags = side == "live" and event in ("freeze", "unfreeze")
        if UNSOUND.isdisjoint(parts) and not keeps_other_flags:
            assert restored.exact, (seed, recipe, restored.notes)


def test_helper_objects_and_strides_come_back(move):
    stored, live = build(optimizer=odd.Projecting), build(optimizer=odd.Projecting)
    train(stored, range(2))
    assert move(stored, live).notes == []
    was, now = (state["optimizer"].state[state["model"][0].weight] for state in (stored, live))
    assert type(now["projector"]) is odd.Projector
    assert now["projector"].basis.stride() == was["projector"].basis.stride() == (1, 6)
    assert now["transposed"].stride() == was["transposed"].stride() == (1, 6)


def test_an_optimizers_own_tensors_are_not_taken_over_for_other_parameters(move):
    stored, live = build(optimizer=odd.Counting), build(optimizer=odd.Counting, event="add a group")
    train(stored, range(2))
    assert any("optimizer/average stays" in note for note in move(stored, live, strict=False).notes)
    assert live["optimizer"].average == 0


class Closing:
    def __init__(self, size):
        self.size = size

    def __del__(self):
        pass


class Locking:
    def __init__(self, size):
        self.lock = threading.Lock()


@pytest.mark.parametrize("cls", [Closing, Locking])
def test_an_object_that_cant_be_rebuilt_is_warned_of_once_and_refused(tmp_path, cls):
    stored, live = build(), build()
    train(stored, range(1))
    stored["optimizer"].state[stored["model"][0].weight]["helper"] = cls(3)
    line = rf"relight.register\({cls.__name__}, encode="
    with pytest.warns(relight.CheckpointWarning, match=line) as caught, relight.Checkpointer(tmp_path, stored) as saver:
        saver.save(1)
        saver.save(2)
    assert len(caught) == 1
    with pytest.raises(relight.StateMismatchError, match=line):
        relight.restore(live, tmp_path)
    assert not relight.restore(live, tmp_path, strict=False).exact
    assert live["model"][0].weight not in live["optimizer"].state
    if cls is Closing:
        relight.register(Closing, encode=vars, decode=lambda attributes: Closing(**attributes))
        assert relight.restore(live, tmp_path).exact
        assert live["optimizer"].state[live["model"][0].weight]["helper"].size == 3


def test_a_checkpoint_cant_have_a_class_of_the_standard_library_built(tmp_path):
    stored = build()
    stored["optimizer"].state[stored["model"][0].weight]["helper"] = warnings.catch_warnings.__new__(
        warnings.catch_warnings
    )
    with pytest.warns(relight.CheckpointWarning):
        relight.save(stored, tmp_path / "c")
    with pytest.raises(relight.StateMismatchError, match="can't be rebuilt"):
        relight.restore(build(), tmp_path / "c")


def test_restore_changes_neither_flags_nor_gradients_and_reports_them_only_for_an_optimizer(move):
    stored, live = build(), build(event="unfreeze")
    live["model"](torch.ones(4)).sum().backward()
    assert move(stored, {"model": live["model"]}).notes == []
    frozen, gradients = move(stored, live).notes
    assert "model/0.weight" in frozen and "zero_grad" in gradients
    assert not live["model"][0].weight.requires_grad and live["model"][2].weight.grad is not None


def adapted(seed):
    torch.manual_seed(seed)
    return {"model": relight.trainable(nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)))}


@pytest.mark.parametrize("seed", [0, 1])
def test_a_resume_knows_the_frozen_weights_that_it_left_out(tmp_path, seed):
    assert resume(tmp_path, adapted(0), adapted(seed)).exact == (seed == 0)
    assert relight.restore(adapted(seed), tmp_path).exact


def test_frozen_weights_are_hashed_again_only_if_they_change(tmp_path, monkeypatch):
    from relight._state import fingerprints

    hashed, digest = [], fingerprints._digest
    monkeypatch.setattr(fingerprints, "_digest", lambda weight: hashed.append(weight) or digest(weight))
    state = adapted(0)
    with relight.Checkpointer(tmp_path, state) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
        assert len(hashed) == 2
        state["model"].module[0].bias.add_(1)
        checkpointer.save(3)
    assert len(hashed) == 3


def test_a_clock_or_a_migration_is_no_alarm(move):
    class Old:
        def state_dict(self):
            return {"count": 3, "now": time.perf_counter()}

        def load_state_dict(self, state):
            pass

    class New(Old):
        total = 0

        def state_dict(self):
            return {"total": self.total, "now": time.perf_counter()}

        def load_state_dict(self, state):
            self.total = state["count"]

    assert move({"a": Old(), "b": Old()}, {"a": Old(), "b": New()}).notes == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_optimizer_state_follows_a_load_hooks_rename(move):
    stored = build(lambda *sizes: nn.utils.weight_norm(nn.Linear(*sizes)))
    live = build(lambda *sizes: nn.utils.parametrizations.weight_norm(nn.Linear(*sizes)))
    train(stored, range(2))
    assert move(stored, live).notes == []
    moments = live["optimizer"].state[live["model"][2].parametrizations.weight.original1]
    assert torch.equal(moments["exp_avg"], stored["optimizer"].state[stored["model"][2].weight_v]["exp_avg"])


@pytest.mark.filterwarnings("ignore:for weight")
def test_a_parameter_that_hooks_leave_on_meta_is_missing(move):
    def make(device):
        model = nn.Linear(2, 2, bias=False, device=device)
        model.register_state_dict_post_hook(lambda _, state, *rest: state.update(w=state.pop("weight") * 2))
        model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=state.pop("w") / 2))
        return {"model": model}

    assert move(make("cpu"), make("meta")).missing == ["model/weight"]


class DeepSpeedEngine(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        module.weight.ds_id = 0
        module.weight.data = torch.empty(0)


@pytest.mark.parametrize("part", [lambda e: e, lambda e: e.module, lambda e: [relight.trainable(e.module)]])
def test_an_engines_placeholders_are_never_stored_and_it_is_never_restored_into(tmp_path, part):
    state = {"model": part(DeepSpeedEngine(nn.Linear(2, 2))), "step": 1}
    with pytest.warns(relight.CheckpointWarning, match="DeepSpeed"):
        relight.save(state, tmp_path / "c")
    assert "weight" not in str(relight.load(tmp_path / "c"))
    with pytest.raises(relight.StateMismatchError, match="DeepSpeed"):
        relight.restore(state, tmp_path / "c", strict=False)


def test_notes_stay_a_few_lines_long(move):
    stored = {"model": nn.ParameterList(torch.ones(size + 2) for size in range(300))}
    live = {"model": nn.ParameterList(torch.ones(2, dtype=torch.float64) for _ in range(600))}
    restored = move(stored, live, strict=False)
    assert len(restored.missing) == 599
    assert len(restored.notes) <= 10 and max(map(len, restored.notes)) < 200


def test_a_name_that_has_passed_to_another_kind_of_class_is_not_used(move):
    old = dataclasses.make_dataclass("Point", ["x"])
    live = {"points": [], "other": collections.namedtuple("Point", "y")(0)}
    assert not move({"points": [old(1)], "other": live["other"]}, live).exact
    assert live["points"] == [{"x": 1}]


def test_a_fortran_order_array_is_filled_where_it_is(move):
    stored = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    array = np.zeros((3, 4), order="F")
    live = {"array": array}
    move({"array": stored}, live)
    assert live["array"] is array and np.array_equal(array, stored)


def test_a_list_of_tensordicts_comes_back(move):
    tensordict = pytest.importorskip("tensordict")
    stored = tensordict.TensorDict(reward=torch.ones(3), seen={"pixels": torch.rand(3, 2)}, batch_size=[3])
    live = {"replay": []}
    assert move({"replay": [stored]}, live).notes == []
    assert live["replay"][0].batch_size == (3,) and (live["replay"][0] == stored).all()
