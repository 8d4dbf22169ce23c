"""Promises that have to hold on any accelerator. Each is a function of a device and an empty folder.

They are written once, and run both on the simulator and on a real device.
"""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import nn

import relight
from relight import distributed
from relight._torch import streams

CHECKS = {}


def check(*variants):
    """Adds a function to `CHECKS`, once for each dict of further arguments."""

    def add(function):
        for options in variants or [{}]:
            words = [f"{name}={getattr(value, '__name__', value)}" for name, value in options.items()]
            CHECKS["-".join([function.__name__, *words])] = functools.partial(function, **options)
        return function

    return add


def assert_equal(found, expected):
    """Devices and dtypes count too."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def keep_busy(device):
    """Makes sure that what is queued next is still pending when Python gets to the save. On the simulator it is."""
    if device.type != "sim":
        square = torch.ones(4096, 4096, device=device)
        for _ in range(20):
            square @ square


def on_another_stream(device):
    if not streams.has_streams(device):
        return contextlib.nullcontext()
    module = torch.get_device_module(device)
    return module.stream(module.Stream(device))


def width_for(device):
    """On a real device, tensors have to be large for a copy to take a while."""
    return 16 if device.type in ("sim", "cpu", "meta") else 2048


def training_state(device, seed, optimizer=torch.optim.AdamW, **options):
    distributed.set_seed(seed)
    width = width_for(device)
    model = nn.Sequential(nn.Linear(8, width), nn.Dropout(0.5), nn.Linear(width, width)).to(device)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.01, **options)}


def train(state, steps, after_step=lambda step: None):
    device = next(state["model"].parameters()).device
    for step in steps:
        state["optimizer"].zero_grad()
        state["model"](torch.randn(4, 8, device=device)).square().mean().backward()
        state["optimizer"].step()
        after_step(step + 1)
    return tensors_of(state)


def tensors_of(state):
    found = dict(state["model"].state_dict())
    for number, own in state["optimizer"].state_dict()["state"].items():
        found |= {f"{number}.{name}": value for name, value in own.items()}
    return found


def copied(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


@check({}, {"overlap": True}, {"background": False})
def a_run_resumes_exactly(device, folder, **options):
    unbroken = train(training_state(device, 0), range(4))
    state = training_state(device, 0)
    with relight.Checkpointer(folder, state, every=2, **options) as checkpointer:
        checkpointer.resume()
        train(state, range(3), checkpointer.maybe_save)
    state = training_state(device, 1)
    with relight.Checkpointer(folder, state, **options) as checkpointer:
        restored = checkpointer.resume()
    assert (restored.step, restored.exact) == (2, True)
    assert_equal(train(state, range(2, 4)), unbroken)


class Counting(torch.optim.Optimizer):
    """Another library's optimizer, which keeps its scalars the other way round from torch's."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"step": parameter.new_ones(()), "scale": torch.ones(())}


@check()
def an_optimizers_scalars_go_back_to_where_it_keeps_them(device, folder):
    kinds = [(torch.optim.NAdam, {}), (torch.optim.ASGD, {}), (torch.optim.AdamW, {"fused": True}), (Counting, {})]
    if device.type in ("cuda", "sim"):
        kinds.append((torch.optim.NAdam, {"capturable": True}))
    for number, (optimizer, options) in enumerate(kinds):
        saved, live = (training_state(device, seed, optimizer, **options) for seed in (0, 1))
        expected = train(saved, range(1))
        relight.save(saved, folder / str(number))
        relight.restore(live, folder / str(number))
        assert_equal(tensors_of(live), expected)


@check({"background": True}, {"background": False})
def a_save_has_the_values_at_the_call_though_kernels_are_pending_and_more_follow(device, folder, background):
    with on_another_stream(device):
        x = torch.zeros(8 * width_for(device) ** 2, device=device)
        with relight.Checkpointer(folder, {"x": x}, background=background) as checkpointer:
            for step in (1, 2):
                checkpointer.wait()
                keep_busy(device)
                x.fill_(step)
                checkpointer.save(step)
                x.fill_(-1)
    saved = [relight.load(checkpoint.path, device="cpu")["x"] for checkpoint in relight.list_checkpoints(folder)]
    assert [x.unique().tolist() for x in saved] == [[1], [2]]


@check()
def a_restore_comes_after_pending_kernels_and_before_later_ones(device, folder):
    # Each component is a file, so there are more reads than buffers.
    saved = {f"x{number}": torch.full((width_for(device) ** 2 // 4,), float(number)) for number in range(40)}
    relight.save(saved, folder / "saved")
    with on_another_stream(device):
        live = {name: torch.empty_like(tensor, device=device) for name, tensor in saved.items()}
        keep_busy(device)
        for tensor in live.values():
            tensor.fill_(-1)
        relight.restore(live, folder / "saved")
        assert_equal({name: tensor.cpu() for name, tensor in live.items()}, saved)


def awkward_tensors(device, seed):
    torch.manual_seed(seed)
    x = torch.randn(4, 6, 8, 10).to(device)
    waves = torch.randn(3, 50, dtype=torch.complex64)
    return {
        "channels_last": x.contiguous(memory_format=torch.channels_last),
        "transposed": x.clone().transpose(0, 3),
        "strided": x.clone()[:, ::2, 1],
        "scalar": x.sum(),
        "empty": x.clone()[:0],
        "bf16": x.bfloat16(),
        "bool": x > 0,
        "conjugate": waves.to(device).conj(),
        "adjoint": waves.to(device).mH,
        "negative": waves.to(device).conj().imag,
        "over several blocks": torch.randn(1100, 1100).to(device).t(),
        "host": x.cpu(),
    }


@check({"background": True}, {"background": False})
def views_of_any_kind_are_saved_and_restored_in_place(device, folder, background):
    saved, live = awkward_tensors(device, 0), awkward_tensors(device, 1)
    places = [(tensor.data_ptr(), tensor.stride()) for tensor in live.values()]
    with relight.Checkpointer(folder, {"all": saved}, background=background) as checkpointer:
        keep_busy(device)
        checkpointer.save(1)
    relight.restore({"all": live}, folder)
    assert [(tensor.data_ptr(), tensor.stride()) for tensor in live.values()] == places
    loaded = relight.load(folder, device="cpu")["all"]
    for name, tensor in saved.items():
        assert torch.equal(loaded[name], tensor.cpu()), name
        assert torch.equal(live[name].cpu(), tensor.cpu()), name


@check()
def a_meta_model_becomes_real_on_the_device_in_its_own_dtype(device, folder):
    saved, live = nn.Linear(3, 3, device=device), nn.Linear(3, 3, device="meta", dtype=torch.bfloat16)
    relight.save({"model": saved}, folder / "saved")
    relight.restore({"model": live}, folder / "saved", device=device, strict=False)
    assert_equal(live.state_dict(), saved.bfloat16().state_dict())


@check()
def a_copy_that_raises_leaves_none_under_way(device, folder):
    if not streams.has_streams(device):
        return
    state = training_state(device, 0)
    queue_copies = torch._foreach_copy_

    def queue_and_fail(*args, **kwargs):
        queue_copies(*args, **kwargs)
        raise RuntimeError("out of memory")

    with relight.Checkpointer(folder, state) as checkpointer:
        keep_busy(device)
        with mock.patch("torch._foreach_copy_", queue_and_fail), pytest.raises(RuntimeError, match="out of memory"):
            checkpointer.save(1)
        assert streams.side_stream(state["model"][0].weight.device).query()
    assert not relight.list_checkpoints(folder)


@check()
def a_step_that_comes_at_once_does_not_reach_an_overlapped_save(device, folder):
    state = training_state(device, 0)
    with relight.Checkpointer(folder, state, overlap=True) as checkpointer:
        keep_busy(device)
        expected = copied(train(state, range(1)))
        checkpointer.save(1)
        state["optimizer"].step()
    relight.restore(state, folder)
    assert_equal(tensors_of(state), expected)


def captured_step(optimizer, device):
    """A function that replays the step from a graph, or None on a device that has no graphs."""
    module = torch.get_device_module(device)
    if not hasattr(module, "CUDAGraph"):
        return None
    graph = module.CUDAGraph()
    with module.graph(graph):
        optimizer.step()
    return graph.replay


GRAPHED = [{"capturable": True, "fused": True}, {"optimizer": torch.optim.SGD, "momentum": 0.9}]


@check(*({"captured_first": first, **options} for options in GRAPHED for first in (True, False)))
def a_replayed_step_does_not_reach_an_overlapped_save(device, folder, captured_first, **options):
    state = training_state(device, 0, **options)
    train(state, range(1))
    replay = captured_first and captured_step(state["optimizer"], device)
    with relight.Checkpointer(folder, state, overlap=True) as checkpointer:
        if not captured_first:
            checkpointer.save(0)
            state["optimizer"].step()
            replay = captured_step(state["optimizer"], device)
        for step in (1, 2):
            expected = copied(tensors_of(state))
            checkpointer.save(step)
            (replay or state["optimizer"].step)()
            torch.get_device_module(device).synchronize()
    relight.restore(state, folder)
    assert_equal(tensors_of(state), expected)


@check()
def a_captured_step_is_still_valid_after_a_roll_back(device, folder):
    state = training_state(device, 0, **GRAPHED[0])
    held = train(state, range(1))  # If the restore replaced these, a replay would otherwise write to freed memory.
    replay = captured_step(state["optimizer"], device) or state["optimizer"].step
    relight.save(state, folder / "saved")
    replay()
    expected = copied(held)
    relight.restore(state, folder / "saved")
    replay()
    assert_equal(tensors_of(state), expected)


@check()
def the_report_names_a_recurrent_layer_with_dropout_of_cudnns_own(device, folder):
    def restored(name, where, **options):
        state = {"model": nn.ModuleDict({"encoder": nn.LSTM(4, 4, **options)}).to(where)}
        relight.save(state, folder / name)
        return relight.restore(state, folder / name, rng=True)

    report = restored("hidden", device, num_layers=2, dropout=0.5)
    if device.type in ("cuda", "sim"):
        assert not report.exact and "cuDNN" in report.notes[0] and "encoder" in report.notes[0]
    assert restored("none", device, num_layers=2).exact
    assert restored("host", "cpu", num_layers=2, dropout=0.5).exact
