"""FSDP as Accelerate prepares it, on whatever device there is."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import relight


def _job(version, seed, device, sync_each_batch):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=version, use_orig_params=version == 1 or None)
    accumulation = accelerate.utils.GradientAccumulationPlugin(num_steps=2, sync_each_batch=sync_each_batch)
    accelerator = accelerate.Accelerator(cpu=device == "cpu", gradient_accumulation_plugin=accumulation)
    # Accelerate chooses FSDP only for several accelerators, though all that it then does works without them.
    for state in (accelerate.PartialState(), accelerator.state):
        vars(state).update(distributed_type=accelerate.DistributedType.FSDP, fsdp_plugin=plugin)
        if device == "cpu":  # FSDP1 takes Accelerate's "cpu:0" for another device.
            state.device = torch.device("cpu")
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 3))
    loader = DataLoader(torch.arange(48.0).view(16, 3) / 48, 2, shuffle=True)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.05), loader)


def losses_after_resume(folder, version, stop, device="cpu", sync_each_batch=False):
    """Collective. Returns the report, and the losses after batch `stop` of an unbroken run and of a resumed one."""
    runs = []
    for is_resumed in (False, True):
        accelerator, model, optimizer, loader = _job(version, int(is_resumed), device, sync_each_batch)
        state = relight.accelerate.state(accelerator)
        if is_resumed:
            restored = relight.restore(state, folder, rng=True)
        losses = []
        for _ in range(state["loader"].epoch, 2):
            for batch in loader:
                with accelerator.accumulate(model):
                    loss = model(batch).square().mean()
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                losses.append(loss.item())
                if not is_resumed and len(losses) == stop:
                    relight.save(state, folder)
        runs.append(losses)
    assert accelerator.is_fsdp2 == (version == 2)
    assert len(list(folder.glob("model-*"))) == dist.get_world_size()
    return restored, runs[0][stop:], runs[1]
