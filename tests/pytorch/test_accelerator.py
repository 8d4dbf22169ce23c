"""What only a real CUDA, XPU or MPS device can show."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import relight
from relight import distributed

DEVICE = torch.accelerator.current_accelerator(check_available=True)
KIND = DEVICE and DEVICE.type
pytestmark = pytest.mark.skipif(KIND not in ("cuda", "xpu", "mps"), reason="needs a CUDA, XPU or MPS device")
needs_cuda = pytest.mark.skipif(KIND != "cuda", reason="needs a CUDA device")


def assert_equal(found, expected):
    """Devices and dtypes count too."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def keep_busy():
    """Queues enough work that what follows is still pending when Python gets to the save."""
    square = torch.ones(4096, 4096, device=DEVICE)
    for _ in range(20):
        square @ square


def training_state(seed, **options):
    distributed.set_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout(0.5), torch.nn.Linear(256, 1)).to(DEVICE)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}


def train(state, steps, after_step=lambda step: None):
    for step in steps:
        state["optimizer"].zero_grad()
        state["model"](torch.randn(32, 64, device=DEVICE)).square().mean().backward()
        state["optimizer"].step()
        after_step(step + 1)
    return state["model"].state_dict(), state["optimizer"].state_dict()["state"]


def assert_resumes_exactly(directory, optimizer_options, **options):
    unbroken = train(training_state(0, **optimizer_options), range(6))
    state = training_state(0, **optimizer_options)
    with relight.Checkpointer(directory, state, every=2, **options) as checkpointer:
        checkpointer.resume()
        train(state, range(5), checkpointer.maybe_save)
    state = training_state(1, **optimizer_options)
    with relight.Checkpointer(directory, state, **options) as checkpointer:
        restored = checkpointer.resume()
    assert (restored.step, restored.exact) == (4, True)
    assert_equal(train(state, range(4, 6)), unbroken)


def awkward_tensors(seed):
    torch.manual_seed(seed)
    x = torch.randn(4, 6, 8, 10, device=DEVICE)
    return {
        "channels_last": x.contiguous(memory_format=torch.channels_last),
        "transposed": x.clone().transpose(0, 3),
        "strided": x.clone()[:, ::2, 1],
        "scalar": x.sum(),
        "empty": x.clone()[:0],
        "bf16": x.bfloat16(),
        "bool": x > 0,
        "large": torch.randn(6000, 6000, device=DEVICE).t(),
        "host": x.cpu(),
    }


@pytest.mark.parametrize("background", [True, False])
def test_a_save_has_the_values_at_the_call_though_kernels_are_pending_and_more_follow(tmp_path, background):
    x = torch.zeros(2**25, device=DEVICE)
    with relight.Checkpointer(tmp_path, {"x": x}, background=background) as checkpointer:
        for step in (1, 2, 3):
            keep_busy()
            x.fill_(step)
            checkpointer.save(step)
            x.fill_(-1)
    stored = [relight.load(checkpoint.path)["x"].unique().tolist() for checkpoint in relight.list_checkpoints(tmp_path)]
    assert stored == [[1], [2], [3]]


@needs_cuda
def test_saving_and_restoring_follow_the_callers_stream(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(2**25, device=DEVICE)
        with relight.Checkpointer(tmp_path, {"x": x}) as checkpointer:
            keep_busy()
            x.fill_(1)
            checkpointer.save(1)
        keep_busy()
        x.fill_(2)
        relight.restore({"x": x}, tmp_path)
        assert x.unique().tolist() == [1]


@pytest.mark.parametrize("background", [True, False])
def test_tensors_of_any_strides_are_restored_in_place(tmp_path, background):
    saved, live = awkward_tensors(0), awkward_tensors(1)
    places = [(tensor.data_ptr(), tensor.stride()) for tensor in live.values()]
    with relight.Checkpointer(tmp_path, saved, background=background) as checkpointer:
        checkpointer.save(1)
    relight.restore(live, tmp_path)
    assert_equal(live, saved)
    assert [(tensor.data_ptr(), tensor.stride()) for tensor in live.values()] == places
    assert_equal(relight.load(tmp_path, device=DEVICE)["transposed"], saved["transposed"])


def test_a_meta_model_becomes_real_on_the_device(tmp_path):
    saved, live = torch.nn.Linear(3, 3, device=DEVICE), torch.nn.Linear(3, 3, device="meta")
    relight.save({"model": saved}, tmp_path / "saved")
    relight.restore({"model": live}, tmp_path / "saved", device=DEVICE)
    assert_equal(live.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"fused": True}, pytest.param({"capturable": True}, marks=needs_cuda)], ids=str
)
def test_an_optimizer_resumes_with_its_step_where_it_needs_it(tmp_path, options):
    assert_resumes_exactly(tmp_path, options)


@pytest.mark.parametrize("options", [{"overlap": True}, {"background": False}], ids=str)
def test_each_way_of_saving_resumes_exactly(tmp_path, options):
    assert_resumes_exactly(tmp_path, {}, **options)


def test_the_generator_is_restored_in_a_process_whose_device_was_asleep(tmp_path):
    torch.rand(1, device=DEVICE)
    relight.save({"x": 1}, tmp_path / "saved")
    script = f"""
import relight, torch
torch.manual_seed(1)
relight.save({{"x": 1}}, "{tmp_path}/asleep")
assert not (torch.cuda.is_initialized() or torch.xpu.is_initialized())
assert relight.restore({{"x": 0}}, "{tmp_path}/saved", rng=True).exact
print(torch.rand(3, device="{KIND}").tolist())
"""
    printed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.strip() == str(torch.rand(3, device=DEVICE).tolist())


@needs_cuda
def test_everything_works_when_the_default_group_is_nccl_only(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        distributed.synchronize_rng()
        distributed.wait_for_everyone()
        tree = awkward_tensors(0)
        assert_equal(distributed.gather(tree), tree | {"scalar": tree["scalar"][None]})
        assert_resumes_exactly(tmp_path / "run", {})
    finally:
        dist.destroy_process_group()
