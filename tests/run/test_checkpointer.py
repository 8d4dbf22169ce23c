import argparse
import contextlib
import dataclasses
import datetime
import logging
import math
import os
import time

import pytest
import torch
from omegaconf import OmegaConf
from support.folders import data_file, flip_bit, held_writes, listing, step_folder, steps
from support.training import assert_same, assert_same_state, new_state, train, trained_state

import relight
from relight import Best, Checkpointer, Every, Last


def run_of(directory, saves, **options):
    """Saves `{"step": step}` at each step. `saves` may map steps to losses."""
    state = {"step": 0, "model": torch.zeros(3)}
    with Checkpointer(directory, state, **options) as checkpointer:
        checkpointer.resume()
        for step in saves:
            state["step"] = step
            checkpointer.save(step, metrics={"loss": saves[step]} if isinstance(saves, dict) else None)


def resumed_step(directory, **options):
    state = {"step": 0, "model": torch.zeros(3)}
    with Checkpointer(directory, state) as checkpointer:
        assert checkpointer.resume(**options).step == state["step"]
    return state["step"]


@pytest.mark.parametrize(
    "options", [{}, {"background": False}, {"overlap": True, "incremental": True, "compress": True}]
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, options):
    unbroken = new_state()
    expected = train(unbroken, 9)
    losses = []
    for seed, stop in enumerate((4, 7, 9)):
        state = new_state(seed)
        with Checkpointer(tmp_path, state, every=2, keep=2, **options) as checkpointer:
            restored = checkpointer.resume()
            assert restored.exact and not restored.notes and (restored.path is None) == (seed == 0)
            del losses[restored.step :]
            for step in range(restored.step + 1, stop + 1):
                losses += train(state)
                checkpointer.maybe_save(step)
    assert losses == expected
    assert_same_state(state, unbroken)
    assert sorted(os.listdir(tmp_path)) == ["step-00000006", "step-00000008"]


def test_a_change_after_save_returns_is_not_in_the_checkpoint(tmp_path, monkeypatch):
    state = {"weight": torch.zeros(3), "log": {"losses": [1.0]}}
    with Checkpointer(tmp_path, state) as checkpointer, held_writes(monkeypatch):
        checkpointer.save(1)
        state["weight"] += 1
        state["log"]["losses"].append(2.0)
        assert steps(tmp_path) == []
    stored = relight.load(tmp_path)
    assert stored["weight"].sum() == 0 and stored["log"] == {"losses": [1.0]}


def test_the_state_is_read_afresh_at_each_save(tmp_path):
    state = {"a": torch.ones(3)}
    with Checkpointer(tmp_path, state) as checkpointer:
        for step, size in enumerate((3, 5000, 2, 2)):
            state["a"], state[f"n{step}"] = torch.full((size,), step), step
            with torch.inference_mode(step == 2):
                checkpointer.save(step)
            checkpointer.wait()
            assert torch.equal(relight.load(tmp_path)["a"], state["a"])
    assert relight.open(tmp_path).components == list(state)


def due(directory, every, calls):
    with Checkpointer(directory, {}, every=every) as checkpointer:
        return [step for step in calls if checkpointer.maybe_save(step)]


@pytest.mark.parametrize(
    ("every", "calls", "expected"),
    [
        (None, range(5), []),
        (2, [0, 0, 1, 1, 2, 2, 3, 4, 4], [2, 4]),
        *((every, range(1, 3001), [1000, 2000, 3000]) for every in ("1000", " 1,000 Steps", "1e3", 1e3, "1k", "1_000")),
        (10, range(0, 35, 4), [12, 20, 32]),
        (lambda step: step in (1, 3), [1, 1, 2, 3], [1, 3]),
        ([4, lambda step: step == 1, "1 h"], range(6), [1, 4]),
    ],
)
def test_maybe_save_saves_when_due(tmp_path, every, calls, expected):
    assert due(tmp_path, every, calls) == expected == steps(tmp_path)


@pytest.mark.parametrize(
    "every", ["10min", "10 Minutes", " 600s", "9m 60s", "00:10:00", "0-0:10:00", datetime.timedelta(minutes=10)]
)
def test_a_duration_counts_from_the_last_save(tmp_path, monkeypatch, every):
    def calls():
        for step in range(1, 8):
            monkeypatch.setattr(time, "monotonic", lambda step=step: step * 250.0)
            yield step

    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    assert due(tmp_path, every, calls()) == [3, 6]


@pytest.mark.parametrize(
    "options",
    [
        *({"every": every} for every in (0, -1, 1.5, True, "1.5", "1:30", "soon", "1,5 h", "0s", [None])),
        *({"keep": keep} for keep in (0, "3", [], True, Last)),
        {"config": 3},
        {"overlap": True, "background": False},
        {"signals": [9]},
        {"on_commit": 1},
    ],
)
def test_a_wrong_argument_is_refused_at_once(tmp_path, options):
    with pytest.raises((ValueError, TypeError)):
        Checkpointer(tmp_path / "run", {}, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("timeout", [0, float("nan"), None, "10min"])
def test_a_wrong_timeout_is_refused_by_name(tmp_path, timeout):
    with pytest.raises((ValueError, TypeError), match=r"timeout must be .* seconds"):
        Checkpointer(tmp_path, {}, timeout=timeout)


@pytest.mark.parametrize("call", [{"step": -1}, {"step": 1.5}, {"metrics": {"a": "b"}}, {"only": ["absent"]}])
def test_a_wrong_argument_to_save_is_refused_at_once(tmp_path, call):
    with Checkpointer(tmp_path, {"a": 1}) as checkpointer, pytest.raises((ValueError, TypeError)):
        checkpointer.save(**{"step": 1} | call)


def test_resume_finds_an_unsupported_value(tmp_path):
    with pytest.raises(relight.UnsupportedValueError, match="hook"), Checkpointer(tmp_path, {"hook": print}) as c:
        c.resume()


LOSSES = {1: 0.9, 2: 0.1, 3: math.nan, 4: 0.5, 5: 0.1, 6: math.inf, 7: 0.7}


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (None, [1, 2, 3, 4, 5, 6, 7]),
        (2, [6, 7]),
        (Best("loss"), [2, 7]),
        ([Best("loss", "max", n=2)], [1, 6, 7]),
        ([Last(2), Every(3)], [3, 6, 7]),
        ([lambda checkpoint: checkpoint.step == 4], [4, 7]),
        (Best("absent"), [7]),
    ],
)
def test_whatever_a_policy_wants_stays_and_so_does_the_newest(tmp_path, keep, expected):
    run_of(tmp_path, LOSSES, keep=keep)
    assert steps(tmp_path) == expected


def test_metrics_can_be_added_later_and_survive_a_second_save(tmp_path):
    with Checkpointer(tmp_path, {"model": torch.ones(3)}, keep=[Best("accuracy", "max")]) as checkpointer:
        assert checkpointer.best("accuracy") is None
        for step, accuracy in ((1, 0.5), (2, 0.9), (3, 0.7)):
            checkpointer.save(step, metrics={"loss": torch.tensor(0.5), "nan": math.nan})
            checkpointer.wait()
            file = data_file(step_folder(tmp_path, step))
            checkpointer.record(step, {"accuracy": accuracy})
            assert file.exists()
        checkpointer.save(3, metrics={"loss": 2})
        assert checkpointer.best("accuracy", "max").step == 2 and checkpointer.best("nan") is None
        with pytest.raises(relight.CheckpointNotFoundError, match="step 1"):
            checkpointer.record(1, {"late": 1})
    assert steps(tmp_path) == [2, 3]
    assert repr(relight.open(tmp_path).metrics) == "{'loss': 2, 'nan': nan, 'accuracy': 0.7}"
    assert len(os.listdir(step_folder(tmp_path, 3))) == 3


def test_newest_is_the_order_of_commits(tmp_path):
    run_of(tmp_path, [10, 9])
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    assert steps(tmp_path) == [10, 9] and resumed_step(tmp_path) == 9


def test_what_a_roll_back_left_behind_is_neither_ranked_nor_pruned(tmp_path):
    run_of(tmp_path, {100: 0.5, 5000: 0.1})
    state = {"step": 0, "model": torch.zeros(3)}
    with Checkpointer(tmp_path, state, keep=2) as checkpointer:
        assert checkpointer.resume(step=100).step == state["step"] == 100
        assert checkpointer.best("loss").step == 100
        state["step"] = 200
        checkpointer.save(200)
    assert resumed_step(tmp_path) == 200
    run_of(tmp_path, [300], keep=2)
    assert steps(tmp_path) == [5000, 200, 300]
    assert resumed_step(tmp_path, step=5000) == 5000
    with pytest.raises(relight.CheckpointNotFoundError, match="step 7"):
        resumed_step(tmp_path, step=7)


def test_a_partial_checkpoint_neither_replaces_nor_displaces_a_whole_one(tmp_path):
    state = trained_state()
    with Checkpointer(tmp_path, state, keep=1) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(1, only=["model"])
        checkpointer.save(2, only=["model"])
    assert [(c.step, c.partial) for c in relight.list_checkpoints(tmp_path)] == [(1, False), (2, True)]
    assert relight.open(tmp_path).step == 1
    with Checkpointer(tmp_path, new_state()) as checkpointer:
        assert checkpointer.resume().step == 1
        with pytest.warns(relight.CheckpointWarning, match="partial"):
            restored = checkpointer.resume(step=2)
    assert (restored.step, restored.missing, restored.exact) == (2, ["scheduler", "optimizer"], False)


def warns_of_corruption(expected):
    if expected:
        return pytest.warns(relight.CheckpointWarning, match="corrupt")
    return contextlib.nullcontext()


@pytest.mark.parametrize("name", ["model-*", "index-*", "checkpoint.json"])
def test_resume_falls_back_from_a_corrupt_checkpoint_and_leaves_it(tmp_path, name):
    run_of(tmp_path, [1, 2, 3])
    flip_bit(next(step_folder(tmp_path, 3).glob(name)), -5)
    damaged = listing(step_folder(tmp_path, 3))
    with pytest.warns(relight.CheckpointWarning, match="step-00000003"):
        run_of(tmp_path, [4], keep=2)
    # A damaged root is met on every resume, and other damage only while that checkpoint is the newest.
    with warns_of_corruption(name == "checkpoint.json"):
        run_of(tmp_path, [5], keep=3)
    assert sorted(os.listdir(tmp_path)) == [f"step-0000000{step}" for step in (2, 3, 4, 5)]
    assert listing(step_folder(tmp_path, 3)) == damaged


@pytest.mark.parametrize("name", ["model-*", "checkpoint.json"])
def test_resume_never_starts_afresh_over_a_damaged_run(tmp_path, name):
    run_of(tmp_path, [1, 2])
    for path in tmp_path.glob(f"*/{name}"):
        path.write_bytes(b"")
    # With no root to read there is no checkpoint to try, and so none to pass over.
    warned = warns_of_corruption(name != "checkpoint.json")
    with warned, pytest.raises(relight.CorruptCheckpointError, match="Every checkpoint"):
        resumed_step(tmp_path)


def test_a_checkpoint_that_is_only_unreachable_is_not_passed_over(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    run_of(tmp_path, [1, 2])
    monkeypatch.setattr(os, "preadv", refuse)
    with pytest.raises(relight.StorageError, match="Permission denied"):
        resumed_step(tmp_path)


def test_saving_over_a_run_needs_a_resume_and_the_lock(tmp_path):
    due(tmp_path, 1, [1])
    with Checkpointer(tmp_path, {}) as first, Checkpointer(tmp_path, {}) as second:
        for _ in range(2):
            with pytest.raises(relight.RunConflictError, match=r"resume\(\)"):
                first.save(2)
        first.resume()
        with pytest.raises(relight.RunConflictError, match=f"process {os.getpid()}"):
            second.resume()
        first.save(2)
    assert steps(tmp_path) == [1, 2]


def test_a_closed_checkpointer_can_go_on_unless_another_has(tmp_path):
    checkpointer = Checkpointer(tmp_path, {"step": 0, "model": torch.zeros(3)})
    for step in (1, 2):
        checkpointer.save(step)
        checkpointer.close()
    run_of(tmp_path, [3])
    with pytest.raises(relight.RunConflictError):
        checkpointer.save(4)


def test_fine_tuning_restores_weights_and_then_resumes(tmp_path):
    pretrained, state = trained_state(), new_state(1)
    relight.save(pretrained, tmp_path / "pretrained")
    relight.restore({"model": state["model"]}, tmp_path / "pretrained")
    with Checkpointer(tmp_path / "run", state) as checkpointer:
        assert checkpointer.resume() == relight.Restored()
    assert torch.equal(state["model"][0].weight, pretrained["model"][0].weight)


@dataclasses.dataclass
class Config:
    rate: float
    layers: list


@pytest.mark.parametrize("kind", [dict, argparse.Namespace, Config, lambda **fields: OmegaConf.create(fields)])
def test_the_config_is_compared_and_never_restored(tmp_path, kind):
    run_of(tmp_path, [1], config=kind(rate=0.1, layers=[1, 2]))
    assert relight.open(tmp_path).config == {"rate": 0.1, "layers": [1, 2]}
    config = kind(rate=0.2, layers=[1, 2])
    checkpointer = Checkpointer(tmp_path, {"step": 0, "model": torch.zeros(3)}, config=config)
    with checkpointer, pytest.warns(relight.CheckpointWarning, match="another config"):
        assert checkpointer.resume().notes == ["config/rate: stored 0.1, now 0.2"]
    assert config == kind(rate=0.2, layers=[1, 2])


def test_history_has_an_entry_for_each_start(tmp_path):
    for step in (5, 9):
        with Checkpointer(tmp_path, new_state() | {"criterion": torch.nn.MSELoss()}) as checkpointer:
            checkpointer.resume()
            checkpointer.save(step)
    history = relight.open(tmp_path).history
    assert history == checkpointer.history and [entry["step"] for entry in history] == [0, 5]
    classes = [history[1][kind] for kind in ("optimizers", "schedulers", "criteria")]
    assert classes == [{"optimizer": "AdamW"}, {"scheduler": "StepLR"}, {"criterion": "MSELoss"}]
    assert (history[1]["world_size"], history[1]["versions"]["torch"]) == (1, torch.__version__)


def test_a_component_that_the_run_no_longer_has_makes_the_resume_inexact(tmp_path):
    run_of(tmp_path, [1])
    with Checkpointer(tmp_path, {"step": 0}) as checkpointer, pytest.warns(relight.CheckpointWarning, match="model"):
        assert not checkpointer.resume().exact


def test_each_save_is_counted_logged_and_announced(tmp_path, caplog):
    announced = []

    def on_commit(checkpoint):
        checkpoint.verify()
        announced.append(checkpoint.step)

    caplog.set_level(logging.INFO, "relight")
    with Checkpointer(tmp_path, {"x": torch.ones(10_000)}, on_commit=on_commit, keep=1) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
        checkpointer.resume()
    stats = checkpointer.stats
    assert announced == [1, 2] and stats["saves"] == 2
    on_disk = sum(map(len, listing(tmp_path).values()))
    assert 0.95 * on_disk < stats["last_bytes"] <= on_disk
    for cost in ("stall_seconds", "write_seconds", "bytes"):
        assert 0 < stats[f"last_{cost}"] < stats[f"total_{cost}"]
    assert [message.split()[0] for message in caplog.messages] == ["Saved", "Saved", "Resumed"]


def test_each_save_sees_what_has_changed_about_the_same_tensors(tmp_path):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in "abc"})
    state = {"early": None, "model": model, "optimizer": torch.optim.Adam(model.parameters()), "late": None}
    changes = [
        lambda: setattr(model.b, "weight", model.a.weight),
        lambda: setattr(model.b, "weight", torch.nn.Parameter(model.a.weight.detach().t())),
        lambda: setattr(model.c.weight, "data", model.c.weight.data.view(9)),
        lambda: setattr(model.c.bias, "data", model.c.bias.data.view(torch.int32).view(torch.float32)[:2]),
        lambda: model.add_module("renamed", model.pop("c")),
        lambda: model.a.register_buffer("sparse", torch.eye(2).to_sparse()),
        lambda: delattr(model.a, "sparse"),
        lambda: state.update(late=model.a.bias.detach()),
        lambda: state.update(early=model.a.weight.detach()),
        lambda: (model.a(torch.ones(3)).sum().backward(), state["optimizer"].step()),
    ]
    with Checkpointer(tmp_path, state) as checkpointer:
        for step, change in enumerate(changes):
            change()
            for _ in range(2):
                model.a.weight.data += 1
                checkpointer.save(step)
                checkpointer.wait()
                relight.save(state, tmp_path / "afresh")
                assert_same(relight.load(tmp_path), relight.load(tmp_path / "afresh"))
