"""What `incremental` and `compress` save on GPT-2's published weights, and what compressing costs beside ZipNN."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from torch import nn
from zipnn import ZipNN

import relight
from benchmarks import report
from benchmarks.workloads import check_equal, remove


def published_weights():
    weights = relight.load(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    # The file also has the attention masks, which would flatter any compressor.
    return {name.replace(".", "_"): value for name, value in weights.items() if not name.endswith(".attn.bias")}


def space(folder):
    return sum({file.stat().st_ino: file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()}.values())


def incremental(weights):
    adapters = nn.ParameterList(torch.randn(shape) for _ in range(12) for shape in ((768, 8), (8, 2304)))
    model = nn.ModuleDict({"base": nn.ParameterDict(weights).requires_grad_(False), "adapters": adapters})
    optimizer, written = torch.optim.AdamW(adapters.parameters()), []
    with tempfile.TemporaryDirectory() as root:
        with relight.Checkpointer(root, {"model": model, "optimizer": optimizer}, incremental=True) as checkpointer:
            for step in range(10):
                sum(adapter.square().sum() for adapter in adapters).backward()
                optimizer.step()
                checkpointer.save(step)
                checkpointer.wait()
                written.append(checkpointer.stats["last_bytes"])
        check_equal(list(relight.open(root).read("model").values()), list(model.state_dict().values()))
        return {"space_of_ten": space(root) / space(relight.open(root)), "later_writes": max(written[1:]) / written[0]}


def compressed(weights, dtype):
    state = {"model": {name: value.to(dtype) for name, value in weights.items()}}
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as small:
        with (
            relight.Checkpointer(plain, state, keep=1) as a,
            relight.Checkpointer(small, state, keep=1, compress=True) as b,
        ):
            stats = {a: [], b: []}
            for step in range(8):
                for checkpointer in stats:
                    checkpointer.save(step)
                    checkpointer.wait()
                    stats[checkpointer].append(checkpointer.stats)
        check_equal(list(relight.load(small)["model"].values()), list(state["model"].values()))
        stall = {c: statistics.median(one["last_stall_seconds"] for one in stats[c][1:]) for c in stats}
        write = statistics.median(one["last_write_seconds"] for one in stats[b][1:])
        return {
            "size": space(small) / space(plain),
            "stall": stall[b] / stall[a],
            "gb_per_second": space(plain) / write / 1e9,
        }


def cpu_seconds(work, *args, **options):
    began = time.process_time()
    work(*args, **options)
    return time.process_time() - began


def beside_zipnn(weights, rounds=5):
    """The CPU time, on all threads, that `compress=True` adds to a save of bf16, and that ZipNN takes for the same."""
    state = {"model": {name: value.bfloat16() for name, value in weights.items()}}
    data = torch.cat([value.flatten() for value in state["model"].values()]).view(torch.uint8).numpy()
    zipnn = ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=1)
    seconds = {"plain": [], "compressed": [], "ZipNN": []}
    with tempfile.TemporaryDirectory() as root:
        for number in range(rounds):
            for name in ("plain", "compressed"):
                path = Path(root, f"{name}-{number}")
                seconds[name].append(cpu_seconds(relight.save, state, path, compress=name == "compressed"))
                remove(path)
            seconds["ZipNN"].append(cpu_seconds(zipnn.compress, bytearray(data)))  # It writes into what it is given.
    plain, compressed, theirs = map(statistics.median, seconds.values())
    return {
        "added_cpu_seconds": compressed - plain,
        "zipnn_cpu_seconds": theirs,
        "in_zipnns": (compressed - plain) / theirs,
        "zipnn_size": len(zipnn.compress(bytearray(data))) / len(data),
    }


def main():
    weights = published_weights()
    figures = {"incremental": incremental(weights)}
    figures |= {f"compressed {dtype}": compressed(weights, getattr(torch, dtype)) for dtype in ("float32", "bfloat16")}
    figures["beside ZipNN"] = beside_zipnn(weights)
    for name, row in figures.items():
        print(f"{name:22}", "  ".join(f"{key} {value:.3f}" for key, value in row.items()))
    report.record("fewer_bytes", figures)


if __name__ == "__main__":
    main()
