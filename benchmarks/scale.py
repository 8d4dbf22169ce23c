"""A simulation: the planning, index and commit code on the metadata of a 70B model with AdamW under FSDP2.

One process plays each rank in turn. Indexes and roots are really written and read. No tensor data exists and no message
crosses a network, for either tool.
"""

import argparse
import collections
import contextlib
import functools
import math
import tempfile
import time
import tracemalloc
from pathlib import Path

import msgspec
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from benchmarks import report
from relight._api.adapter_table import ADAPTERS
from relight._base.checksums import BLOCK_SIZE, DIGEST_SIZE, digest
from relight._base.tree import Node, walk
from relight._native import agreement, commits, committer, partitioner, schema, stager
from relight._native.file_packer import pack
from relight._native.ledger import Ledger
from relight._native.reader import NativeSource
from relight._ranks.world import group_ranks
from relight._source.metadata import GENERATORS
from relight._source.stored_tensors import StoredTensor
from relight._state.capture import capture
from relight._storage import locate
from relight._torch import generators
from relight._torch.sharding import Sharded, local_boxes

LAYERS, WIDTH, HIDDEN, KEYS, TOKENS = 80, 8192, 28672, 1024, 128256
LAYER = {
    **dict.fromkeys(("attention.wq", "attention.wo"), (WIDTH, WIDTH)),
    **dict.fromkeys(("attention.wk", "attention.wv"), (KEYS, WIDTH)),
    **dict.fromkeys(("feed_forward.w1", "feed_forward.w3"), (HIDDEN, WIDTH)),
    **dict.fromkeys(("attention_norm", "ffn_norm"), (WIDTH,)),
    "feed_forward.w2": (WIDTH, HIDDEN),
}
MOMENTS = ("exp_avg", "exp_avg_sq")
STEPS = collections.defaultdict(lambda: torch.tensor(1000.0))


def shapes(layers=LAYERS):
    inner = {f"layers.{n}.{name}.weight": shape for n in range(layers) for name, shape in LAYER.items()}
    return {"embedding.weight": (TOKENS, WIDTH), **inner, "norm.weight": (WIDTH,), "output.weight": (TOKENS, WIDTH)}


def boxes(shape, rank, size):
    return [box for box, _ in local_boxes(shape, (size,), (rank,), ((0, 1),))]


def captured_by(rank, size):
    @functools.cache
    def shards(shape):
        return [(box, torch.empty(box.size, device="meta")) for box in boxes(shape, rank, size)]

    def sharded(shape):
        return Sharded(torch.float32, shape, shards(shape), 0, "cuda")

    named = shapes()
    moments = {name: {"step": STEPS[name]} | {m: sharded(shape) for m in MOMENTS} for name, shape in named.items()}
    optimizer = {"state": moments, "param_groups": [{"lr": 1e-4, "params": list(named)}]}
    torch.default_generator.manual_seed(rank)
    state = {
        "model": Node("module", "Llama", {name: sharded(shape) for name, shape in named.items()}),
        "optimizer": Node("optimizer", "AdamW", optimizer, {"module": "model", "shapes": named}),
        GENERATORS: generators.capture(),
    }
    return capture(state, ADAPTERS, rehearsal=True)


class Coordinator:
    """Adds up rank 0's time, and the bytes that are sent to it."""

    def __init__(self):
        self.seconds, self.received = collections.Counter(), collections.Counter()

    @contextlib.contextmanager
    def working(self, saves):
        began = time.perf_counter()
        yield
        self.seconds[saves] += time.perf_counter() - began

    def decide(self, saves, messages, judge):
        encoded = [msgspec.msgpack.encode(message) for message in messages]
        self.received[saves] += sum(map(len, encoded))
        with self.working(saves):
            return judge([msgspec.msgpack.decode(message) for message in encoded])

    def decide_on_distinct(self, saves, messages, judge):
        groups = self.decide(saves, map(digest, messages), group_ranks)
        distinct = [messages[ranks[0]] for ranks in groups]
        return self.decide(saves, distinct, lambda sent: judge(list(zip(groups, sent, strict=True))))


def save(folder, size):
    """The rounds of `Stager.stage` and `commit`."""
    first, attempt, label = Coordinator(), schema.new_attempt(), committer.Label(step=1000, epoch=0)
    everyone, trees, catalogs, geometries, seen = set(range(size)), [], [], [], {}
    for rank in range(size):
        captured = captured_by(rank, size)
        inventory = partitioner.inventory(captured, rank)
        trees.append([True, {name: digest(tree) for name, tree in captured.trees.items()}])
        catalogs.append(seen.setdefault(catalog := msgspec.msgpack.encode(inventory.catalog), catalog))
        geometries.append(msgspec.msgpack.encode(inventory.geometries))
    _, holders = first.decide("every", trees, lambda messages: agreement.judge_trees(messages, [0] * size))
    geometries = first.decide("first", geometries, list)
    reply = first.decide_on_distinct("first", catalogs, lambda distinct: agreement.judge_catalogs(distinct, geometries))
    with first.working("first"):
        plan = msgspec.msgpack.decode(reply, type=partitioner.Partition)

    reports, receipts, data_files = [], [], 0
    for rank in range(size):
        captured = captured_by(rank, size)
        reports.append(
            seen.setdefault(text := msgspec.msgpack.encode(agreement.box_digests(captured, plan.checked)), text)
        )
        files = []
        for packed in pack(
            captured, partitioner.own_parts(captured, plan.layout, rank, everyone), (), stager.FILE_SIZE
        ):
            name = schema.data_name(packed.component, attempt, rank, len(files), False)
            digests = bytes(DIGEST_SIZE * math.ceil(packed.size / BLOCK_SIZE))
            files.append(schema.File(name, packed.size, digests, packed.chunks))
        own = {
            name: tree for name, tree in captured.trees.items() if partitioner.holder_for(holders[name], rank) == rank
        }
        index = committer.encode_index(own, files)
        Path(folder.path_of(schema.index_name(attempt, rank))).write_bytes(index)
        receipts.append([len(index), digest(index).hex(), sum(file.size for file in files)])
        data_files += len(files)
    assert not first.decide_on_distinct("every", reports, agreement.judge_digests)

    receipts = first.decide("every", receipts, lambda sent: [committer.Receipt(*each) for each in sent])
    staged = stager.Staged([], None, None, {}, holders, plan.layout, False)
    with contextlib.closing(Ledger(folder, folder.child, None)) as ledger, first.working("every"):
        to = committer.Destination(folder=folder, leaders=[0] * size, ledger=ledger, attempt=attempt, sequence=1)
        commit = committer.publish_root(staged, label, to, committer.Receipts(receipts), 0)
    assert 0 < commit.root.size - 12 * sum(map(math.prod, shapes().values())) < size << 20
    return {
        "first save, s": first.seconds.total(),
        "later saves, s": first.seconds["every"],
        "later saves, bytes received a rank": first.received["every"] / size,
        "files": data_files + len(folder.entries()),
    }


def plan_restore(folder, rank, size, same_size):
    """Finds where each byte of one rank's state is. Returns how many indexes that took."""
    source = NativeSource(commits.read_commit(folder))
    source.generators(rank if same_size else 0)
    trees = [source.tree(name, rank if same_size else None) for name in source.components]
    tensors = [value for _, value in walk(trees) if isinstance(value, StoredTensor)]
    assert len(tensors) == 4 * len(shapes())
    for stored in tensors:
        for box in boxes(stored.shape, rank, size):
            assert sum(piece.box.overlap(box).numel for piece in stored.pieces(box)) == box.numel
    return len(source.indexes._indexes)


def restore(folder, size):
    figures = {}
    for case, new_size in (("restore", size), ("restore on 3/4", size * 3 // 4)):
        began = time.perf_counter()
        figures[f"{case}, indexes read"] = plan_restore(folder, new_size // 2 + 1, new_size, new_size == size)
        figures[f"{case}, planning s"] = time.perf_counter() - began
        tracemalloc.start()
        plan_restore(folder, new_size // 2 + 1, new_size, new_size == size)
        figures[f"{case}, peak MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return figures


def dcp_plan(rank, size, layers):
    properties, items = metadata.TensorProperties(torch.float32), []

    def add(name, kind, shape, offset, part):
        chunk = metadata.ChunkStorageMetadata(torch.Size(offset), torch.Size(part))
        data = planner.TensorWriteData(chunk, properties, torch.Size(shape))
        items.append(planner.WriteItem(metadata.MetadataIndex(name, offset), kind, tensor_data=data))

    for name, shape in shapes(layers).items():
        add(f"optimizer.state.{name}.step", planner.WriteItemType.TENSOR, (), (), ())
        for box in boxes(shape, rank, size):
            for key in (f"model.{name}", *(f"optimizer.state.{name}.{moment}" for moment in MOMENTS)):
                add(key, planner.WriteItemType.SHARD, shape, *box)
    return planner.SavePlan(items, planner_data={})


def with_dcp(path, size, layers):
    """Its coordinator's work on `layers` of the layers, since all of them take gigabytes. It is linear in tensors."""
    plans, share = [dcp_plan(rank, size, layers) for rank in range(size)], len(shapes(layers)) / len(shapes())
    writer, chief = dcp.FileSystemWriter(path), dcp.DefaultSavePlanner()
    chief.set_up_planner({}, is_coordinator=True)
    began = time.perf_counter()
    plans, table = chief.create_global_plan(plans)
    planning = time.perf_counter() - began
    results = [
        [WriteResult(item.index, 1, _StorageInfo(f"__{rank}_0.distcp", at, 1)) for at, item in enumerate(plan.items)]
        for rank, plan in enumerate(plans)
    ]
    began = time.perf_counter()
    writer.finish(table, results)
    writing = time.perf_counter() - began
    return {
        "DCP, share of tensors run": share,
        "DCP on that share, s": planning + writing,
        "DCP scaled up, s": (planning + writing) / share,
        "DCP scaled up, plans cached, s": writing / share,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 256, 512, 1024])
    parser.add_argument("--dcp-layers", type=int, default=8, help=f"of {LAYERS}")
    args, figures = parser.parse_args(), {}
    for size in args.ranks:
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            folder = locate(ours, None)
            own = figures[size] = save(folder, size) | restore(folder, size) | with_dcp(theirs, size, args.dcp_layers)
        own["later saves, times quicker than DCP"] = own["DCP scaled up, s"] / own["later saves, s"]
    print(f"{'SIMULATION, 70B; ranks:':38}" + "".join(f"{size:>10}" for size in figures))
    for row in figures[args.ranks[0]]:
        print(f"{row:38}" + "".join(f"{own[row]:10.4g}" for own in figures.values()))
    report.record("scale", {"simulation": True, "ranks": figures})


if __name__ == "__main__":
    main()
