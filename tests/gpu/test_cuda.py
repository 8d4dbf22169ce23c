"""What only a real CUDA device can show. The checks that the simulator runs too are in `tests/devices`."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from support.device_checks import assert_equal, awkward_tensors, copied, tensors_of, train, training_state
from torch import nn

import relight
from relight import distributed
from relight._torch import dtypes, streams

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = torch.device("cuda", 0)
MIB = 1 << 20


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 24  # Three batches, so that a resumed run crosses into the next epoch.

    def __getitem__(self, index):
        return torch.randn(16) + index


class Job:
    """A whole training loop, in mixed precision."""

    def __init__(self, seed, precision=torch.bfloat16, wrap=lambda model: model, workers=0):
        distributed.set_seed(seed)
        model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Linear(64, 3))
        self.precision = precision
        self.model = wrap(model.to(DEVICE))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, fused=True)
        self.scaler = torch.amp.GradScaler(DEVICE.type, 64.0, growth_interval=3, enabled=precision is torch.float16)
        self.loader = relight.DataLoader(Samples(), 8, shuffle=True, num_workers=workers, pin_memory=True)
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scaler", "loader")}

    def train(self, step, last, after_step=lambda step: None):
        while step < last:
            for batch in self.loader:
                self.optimizer.zero_grad()
                with torch.autocast(DEVICE.type, self.precision):
                    loss = self.model(batch.to(DEVICE, non_blocking=True)).float().square().mean()
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                step += 1
                after_step(step)
                if step == last:
                    break
        return {name: getattr(value, "_local_tensor", value) for name, value in tensors_of(self.state).items()}


def assert_resumes_exactly(folder, overlap, **how):
    unbroken = Job(0, **how).train(0, 7)
    job = Job(0, **how)
    with relight.Checkpointer(folder, job.state, every=2, overlap=overlap) as checkpointer:
        checkpointer.resume()
        job.train(0, 5, checkpointer.maybe_save)
    job = Job(1, **how)
    with relight.Checkpointer(folder, job.state) as checkpointer:
        restored = checkpointer.resume()
    assert (restored.step, restored.exact) == (4, True), restored.notes
    assert_equal(job.train(4, 7), unbroken)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("how", [{}, {"precision": torch.float16}, {"workers": 2}], ids=str)
def test_mixed_precision_resumes_exactly(tmp_path, overlap, how):
    assert_resumes_exactly(tmp_path, overlap, **how)


@pytest.fixture
def nccl_only(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1, device_id=DEVICE)
    yield
    dist.destroy_process_group()


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp2(model, **options):
    mesh = dist.device_mesh.init_device_mesh(DEVICE.type, (1,))
    dist.fsdp.fully_shard(model[0], mesh=mesh, **options)
    return dist.fsdp.fully_shard(model, mesh=mesh, **options)


def fsdp2_with_cpu_offload(model):
    return fsdp2(model, offload_policy=dist.fsdp.CPUOffloadPolicy())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("wrap", [ddp, fsdp2, fsdp2_with_cpu_offload])
def test_wrapped_models_resume_exactly_when_the_group_is_nccl_only(tmp_path, nccl_only, wrap, overlap):
    assert_resumes_exactly(tmp_path / "run", overlap, wrap=wrap)


def test_the_helpers_work_when_the_group_is_nccl_only(nccl_only):
    distributed.synchronize_rng()
    distributed.wait_for_everyone()
    tree = awkward_tensors(DEVICE, 0)
    assert_equal(distributed.gather(tree), tree | {"scalar": tree["scalar"][None]})


def test_the_generator_is_restored_in_a_process_whose_device_was_asleep(tmp_path):
    torch.rand(1, device=DEVICE)
    relight.save({"x": 1}, tmp_path / "saved")
    script = f"""
import relight, torch
torch.manual_seed(1)
with relight.Checkpointer("{tmp_path}/asleep", {{"x": torch.ones(3)}}) as checkpointer:
    checkpointer.resume()
    checkpointer.save(1)
assert not torch.cuda.is_initialized()
assert relight.restore({{"x": 0}}, "{tmp_path}/saved", rng=True).exact
print(torch.rand(3, device="{DEVICE}").tolist())
"""
    printed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.strip() == str(torch.rand(3, device=DEVICE).tolist())


@pytest.mark.parametrize("background", [True, False])
def test_every_dtype_comes_back_bit_for_bit(tmp_path, background):
    bits = torch.randint(2, (32, 32), dtype=torch.uint8).to(DEVICE)
    saved = {str(dtype): bits.clone().view(dtype) for dtype in dtypes.TO_SAFETENSORS}
    live = {name: torch.zeros_like(bits).view(tensor.dtype) for name, tensor in saved.items()}
    with relight.Checkpointer(tmp_path, {"all": saved}, background=background) as checkpointer:
        checkpointer.save(1)
    relight.restore({"all": live}, tmp_path)
    assert [name for name, tensor in live.items() if not torch.equal(tensor.view(torch.uint8), bits)] == []


@pytest.mark.parametrize("options", [{}, {"background": False}], ids=str)
def test_a_large_transposed_tensor_needs_little_more_device_memory_however_often_it_is_saved(tmp_path, options):
    state = {"x": torch.randn(8192, 4096, device=DEVICE).t()}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with relight.Checkpointer(tmp_path, state, keep=1, **options) as checkpointer:
        for step in range(4):
            checkpointer.save(step)
    relight.restore(state, tmp_path)
    assert torch.cuda.max_memory_reserved() - before <= 100 * MIB


def test_no_stream_that_a_program_makes_is_the_one_for_our_copies():
    assert streams.side_stream(DEVICE) not in [torch.cuda.Stream(DEVICE) for _ in range(64)]


def test_a_graph_can_be_captured_while_the_arena_is_pinned_and_while_a_copy_goes_on(tmp_path):
    state = training_state(DEVICE, 0, fused=True) | {"ballast": torch.zeros(64 * MIB, device=DEVICE)}
    expected = copied(train(state, range(1)))
    counter = torch.zeros((), device=DEVICE)

    def capture_during(thread_name):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            counter.add_(1)
            for thread in threading.enumerate():
                if thread.name == thread_name:
                    thread.join()
            graph.capture_end()
        graph.replay()

    with relight.Checkpointer(tmp_path, state, overlap=True) as checkpointer:
        checkpointer.resume()
        capture_during("relight-arena")
        checkpointer.save(1)
        capture_during("relight-save")
    assert counter.item() == 2
    relight.restore(state, tmp_path)
    assert_equal(tensors_of(state), expected)
