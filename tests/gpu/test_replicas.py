"""Replicas are compared on a real GPU as they are on the host. Two gloo ranks share the card."""

import time

import pytest
import torch
import torch.distributed as dist

import relight
from relight._torch import dtypes
from relight._torch.fingerprint import fingerprints

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs CUDA")


def test_a_fingerprint_is_the_same_on_the_gpu_and_needs_little_memory(ranks):
    def views(data):
        found = [data[1:], data[:0], data[5]]
        for dtype in (*dtypes.TO_SAFETENSORS, torch.complex128):
            whole = (data[: 1 << 20] & 1).view(dtype).view(64, 16, -1)
            found += [whole, whole.permute(2, 0, 1), whole[1::2, :, 3:], whole[3, 4, 5]]
        return [*found, whole.conj(), whole.conj().imag, data.view(torch.float32), data.view(torch.bfloat16)[:999]]

    def job():
        data = torch.randint(256, (40 << 20,), dtype=torch.uint8)
        assert fingerprints(views(data.cuda())) == fingerprints(views(data))

        large = [torch.randn(16 << 20, device="cuda") for _ in range(16)]
        before = fingerprints(large)
        large[7].view(torch.int32)[-1] ^= -(1 << 31)
        torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        after = fingerprints(large)
        print(f"Fingerprints of 1 GiB took {(time.perf_counter() - began) * 1e3:.1f} ms.")
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 100 << 20
        assert [number for number in range(16) if before[number] != after[number]] == [7]

    ranks.run(1, job)


@pytest.mark.parametrize("overlap", [False, True])
def test_one_bit_on_one_rank_is_saved(ranks, tmp_path, overlap):
    def job():
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        state = {"model": torch.nn.parallel.DistributedDataParallel(model), "optimizer": optimizer}
        state["model"](torch.ones(1, 1024, device="cuda")).sum().backward()
        optimizer.step()
        moment = optimizer.state[model[2].weight]["exp_avg"]
        expected = moment.clone()
        expected.view(torch.int32)[9, 9] ^= dist.get_rank()
        with relight.Checkpointer(tmp_path, state, overlap=overlap) as checkpointer:
            checkpointer.save(1)
            checkpointer.wait()
            torch.cuda._sleep(200_000_000)  # The change is still queued when the save begins.
            moment.copy_(expected)
            checkpointer.save(2)
            optimizer.step()
        relight.restore(state, tmp_path)
        assert torch.equal(optimizer.state[model[2].weight]["exp_avg"], expected)
        return moment.nbytes

    size = ranks.run(2, job)[0]
    first, second = (sum(file.stat().st_size for file in step.iterdir()) for step in sorted(tmp_path.glob("step-*")))
    assert 0.9 * size < second - first < 1.1 * size
