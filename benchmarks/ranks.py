"""FSDP2 with AdamW on 2 and 4 gloo ranks, beside DCP: a durable save, a resume, and a resume on the other size."""

import argparse
import json
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import relight
from benchmarks import report
from benchmarks.workloads import sync

WIDTH = 768


def build(layers):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH) for _ in range(layers)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().zero_()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def trained(state):
    torch.manual_seed(dist.get_rank())
    for parameter in state["model"].parameters():
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.to_local().normal_()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def fingerprint(state):
    """For each tensor, a sum of its bits that is weighted by row, and so is the same however the rows are split."""
    sums = []
    for parameter in state["model"].parameters():
        moments = state["optimizer"].state[parameter]
        rows = torch.arange(1, len(parameter) + 1).chunk(dist.get_world_size())[dist.get_rank()]
        for tensor in (parameter.detach(), moments["exp_avg"], moments["exp_avg_sq"]):
            sums.append((tensor.to_local().view(torch.int32).view(len(rows), -1).sum(1) * rows).sum())
    dist.all_reduce(total := torch.stack(sums))
    return total.tolist()


def dcp_state(state):
    return dict(zip(state, get_state_dict(state["model"], state["optimizer"]), strict=True))


def dcp_resume(state, path):
    dcp.load(stored := dcp_state(state), checkpoint_id=path)
    set_state_dict(*state.values(), model_state_dict=stored["model"], optim_state_dict=stored["optimizer"])


SAVE = {"relight": relight.save, "DCP": lambda state, path: dcp.save(dcp_state(state), checkpoint_id=path)}
RESUME = {"relight": lambda state, path: relight.restore(state, path, rng=True), "DCP": dcp_resume}


def timed(work, *args):
    dist.barrier()
    began = time.perf_counter()
    work(*args)
    dist.barrier()
    return time.perf_counter() - began


def measure(folder, cases, args):
    """`cases` names, for each measurement, the world size whose checkpoint it is about."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for case, saved_by in cases.items():
        seconds, expected = {tool: [] for tool in SAVE}, folder / f"{saved_by}.fingerprint"
        state = trained(build(args.layers)) if case == "save" else None
        if state and (values := fingerprint(state)) and rank == 0:
            expected.write_text(json.dumps(values))
        for _ in range(args.repeats):
            for tool in SAVE:
                path = folder / f"{tool}-{saved_by}"
                if case == "save":
                    if rank == 0:
                        shutil.rmtree(path, ignore_errors=True)
                    seconds[tool].append(timed(SAVE[tool], state, path))
                else:
                    state = build(args.layers)
                    sync(path, evict=True)
                    seconds[tool].append(timed(RESUME[tool], state, path))
                    assert fingerprint(state) == json.loads(expected.read_text()), f"{tool} restored other values"
        if rank == 0:
            (folder / f"{size} ranks, {case}.json").write_text(json.dumps({t: min(s) for t, s in seconds.items()}))


def run_rank(rank, size, port, work, *args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size)
    work(*args)
    dist.destroy_process_group()


def launch(size, work, *args):
    """Calls `work(*args)` on each of `size` new ranks on this host."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(size))
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    torch.multiprocessing.spawn(run_rank, (size, store.port, work, *args), nprocs=size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="85 MB of state each")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        launch(2, measure, folder, {"save": 2, "resume": 2}, args)
        launch(4, measure, folder, {"save": 4, "resume": 4, "resume from 2": 2}, args)
        launch(2, measure, folder, {"resume from 4": 4}, args)
        figures = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    print(f"{'':24}{'relight':>9}{'DCP':>9}{'faster':>8}")
    for case, seconds in figures.items():
        print(f"{case:24}{seconds['relight']:8.3f}s{seconds['DCP']:8.3f}s{seconds['DCP'] / seconds['relight']:7.2f}x")
    report.record("ranks", {"layers": args.layers, "seconds": figures})


if __name__ == "__main__":
    main()
