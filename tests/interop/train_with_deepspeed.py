"""Trains with the real DeepSpeed on CPU ranks: python train_with_deepspeed.py FOLDER [--weights FILE] CASE...

FOLDER/CASE gets what `save_checkpoint` writes, and beside that `expected.pt`, with DeepSpeed's own account of the
values at the save, and `later.pt`, with those two steps on. This also made tests/foreign/deepspeed-saves.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
from zero_model import SAVED_AT, new_run

# A case is named by its stage, its dtype, its number of ranks and perhaps one of these, as in "2-bf16-3-shuffled".
ZERO_OPTIONS = {
    "shuffled": {"round_robin_gradients": True, "parameter_alignment": True},
    "subgroups": {"sub_group_size": 20},
    "elastic": {"elastic_checkpoint": True},
}


def join_ranks(rank, size, meeting_file):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1")
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=size)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a compiler.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU, if slowly.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def config_of(case):
    stage, dtype, _, *options = case.split("-")
    zero = {"stage": int(stage), "reduce_bucket_size": 500, "allgather_bucket_size": 500}
    if stage == "3":
        zero |= {"stage3_prefetch_bucket_size": 500, "stage3_param_persistence_threshold": 4}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0, "zero_optimization": zero}
    if dtype == "bf16":
        config["bf16"] = {"enabled": True}
    if dtype == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": 4}
    for option in options:
        zero |= ZERO_OPTIONS.get(option, {})
    if "fp32grads" in options:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def values_in(deepspeed, engine):
    """Asks DeepSpeed for the whole float32 weights and moments."""
    stage = engine.zero_optimization_stage()
    if stage in (1, 2) and hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        # It links the moments to their parameters too early, when only the first group has any.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    values = {f"model/{name}": buffer for name, buffer in engine.module.named_buffers()}
    first_names = dict(engine.module.named_parameters())
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            with deepspeed.zero.GatheredParameters([parameter], enabled=stage == 3):
                values[f"model/{name}"] = parameter.clone()
            continue
        trained = trained_values(deepspeed, engine, parameter)
        values |= {f"{key}/{name}": value for key, value in trained.items() if key == "model" or name in first_names}
    return {key: value.detach().float().clone() for key, value in values.items()}


def trained_values(deepspeed, engine, parameter):
    moments = ("exp_avg", "exp_avg_sq")
    optimizer = engine.optimizer
    if engine.zero_optimization_stage():
        values = {key: deepspeed.utils.safe_get_full_optimizer_state(parameter, key) for key in moments}
        return values | {"model": deepspeed.utils.safe_get_full_fp32_param(parameter)}
    if isinstance(optimizer, torch.optim.Optimizer):
        return {key: optimizer.state[parameter][key] for key in moments} | {"model": parameter}
    for index, group in enumerate(optimizer.fp16_groups):
        for position, member in enumerate(group):
            if member is parameter and hasattr(optimizer, "fp32_groups"):
                master = optimizer.fp32_groups[index][position]
                return {key: optimizer.optimizer.state[master][key] for key in moments} | {"model": master}
            if member is parameter:
                master = optimizer.fp32_groups_flat[index]
                flat = {key: optimizer.optimizer.state[master][key] for key in moments} | {"model": master}
                sizes = [other.numel() for other in group]
                return {key: value.split(sizes)[position].view_as(parameter) for key, value in flat.items()}
    raise LookupError("the optimizer doesn't have this parameter")


def train(engine, steps):
    for step in steps:
        engine.backward(engine(step))
        engine.step()


def work(rank, size, meeting_file, options):
    deepspeed = join_ranks(rank, size, meeting_file)
    for case in options.cases:
        if ranks_of(case) != size:
            continue
        run = new_run(seed=0)
        if options.weights:
            run["model"].load_state_dict(torch.load(options.weights))
        if "flat" in case:  # DeepSpeed flattens the groups of stage 0 only for its fused Adam, which needs a compiler.
            deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW
        engine, *_ = deepspeed.initialize(
            model=run["model"], optimizer=run["optimizer"], lr_scheduler=run["scheduler"], config=config_of(case)
        )
        folder = options.folder / case
        train(engine, range(SAVED_AT))
        engine.save_checkpoint(folder, client_state={"seen": 42}, exclude_frozen_parameters="unfrozen" in case)
        values = {"expected.pt": values_in(deepspeed, engine)}
        train(engine, range(SAVED_AT, SAVED_AT + 2))
        values["later.pt"] = values_in(deepspeed, engine)
        if rank == 0:
            for name, tensors in values.items():
                torch.save(tensors, folder / name)
    dist.destroy_process_group()


def ranks_of(case):
    return int(case.split("-")[2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("cases", nargs="+")
    arguments = parser.parse_args()
    for world_size in sorted(set(map(ranks_of, arguments.cases))):
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(work, (world_size, f"{scratch}/meeting", arguments), nprocs=world_size)
