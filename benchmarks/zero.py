"""Making float32 safetensors of a DeepSpeed checkpoint: time and peak memory, beside DeepSpeed's `zero_to_fp32.py`.

The real DeepSpeed writes the checkpoints. Each contestant is timed in a new process once its imports are done.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import safetensors.torch
import torch

import relight
from benchmarks import report
from benchmarks.convert import MIB, peak
from benchmarks.workloads import remove, sync

RANKS = 2
WIDTH = 2048
INTEROP = Path(__file__).resolve().parents[1] / "tests" / "interop"


def save(rank: int, stage: int, layers: int, folder: Path) -> None:
    sys.path.insert(0, str(INTEROP))
    from train_with_deepspeed import join_ranks

    deepspeed = join_ranks(rank, RANKS, folder / f"meeting-{stage}")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    zero = {"stage": stage, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "bf16": {"enabled": True}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(torch.ones(1, WIDTH, dtype=torch.bfloat16)).float().sum())
    engine.step()
    engine.save_checkpoint(folder / "run")
    torch.distributed.destroy_process_group()


def run(contestant: str, source: Path, destination: Path) -> dict[str, float]:
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    convert = relight.convert
    if contestant == "zero_to_fp32":
        sys.path.insert(0, str(source))
        from zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
    before = peak()
    began = time.perf_counter()
    if contestant == "zero_to_fp32":
        convert_zero_checkpoint_to_fp32_state_dict(str(source), str(destination), safe_serialization=True)
    elif contestant == "relight":
        convert(source, f"{destination}/", to="safetensors")
    else:
        convert(source, destination)
    return {"seconds": time.perf_counter() - began, "MiB": (peak() - before) / MIB}


def measure(contestant: str, cache: str, folder: Path) -> dict[str, float]:
    """relight returns once its output is durable and has checked every CRC. `zero_to_fp32.py` does neither."""
    source = folder / "run"
    sync(source, evict=cache == "cold")
    if cache == "warm":
        for file in source.rglob("*.pt"):
            file.read_bytes()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, (contestant, source, folder / contestant))


def race(stage: int, layers: int, repeats: int, folder: Path) -> dict[str, dict[str, float]]:
    torch.multiprocessing.spawn(save, (stage, layers, folder), nprocs=RANKS)
    figures = {}
    for cache in ("cold", "warm"):
        runs: dict[str, list[dict[str, float]]] = {"relight": [], "zero_to_fp32": []}
        for _ in range(repeats):
            for contestant, results in runs.items():
                results.append(measure(contestant, cache, folder))
            ours, theirs = (safetensors.torch.load_file(folder / name / "model.safetensors") for name in runs)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            for contestant in runs:
                remove(folder / contestant)
        figures[f"stage {stage}, {cache}"] = {
            f"{contestant} {name}": min(result[name] for result in results)
            for contestant, results in runs.items()
            for name in ("seconds", "MiB")
        }
    whole = measure("everything", "cold", folder)
    figures[f"stage {stage}, with the optimizer"] = {f"relight {name}": figure for name, figure in whole.items()}
    remove(folder / "everything")
    remove(folder / "run")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", required=True, help="the folder in which DeepSpeed is installed")
    parser.add_argument("--gigabytes", type=float, default=1, help="of master weights and moments")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sys.path.append(options.libraries)
    os.environ["DS_ACCELERATOR"] = "cpu"
    layers = round(options.gigabytes * 1e9 / (12 * WIDTH**2))
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for stage in (2, 3):
            figures |= race(stage, layers, options.repeats, Path(folder))
    print(f"{'':28}{'relight':>17}{'zero_to_fp32':>19}{'ratio':>7}")
    for case, found in figures.items():
        line = f"{case:28}{found['relight seconds']:6.2f} s{found['relight MiB']:5.0f} MiB"
        if seconds := found.get("zero_to_fp32 seconds"):
            line += f"{seconds:8.2f} s{found['zero_to_fp32 MiB']:5.0f} MiB{found['relight seconds'] / seconds:7.2f}"
        print(line)
    report.record("zero", figures)


if __name__ == "__main__":
    main()
