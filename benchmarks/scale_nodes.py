"""A simulation: what one rank does for `copies=2`, and to resume on a node that replaces a lost one.

It has the model of `scale.py`, on nodes of eight ranks. The indexes and roots of two nodes are really written and read.
No tensor data exists, and no message crosses a network.
"""

import argparse
import contextlib
import functools
import math
import tempfile
import time

import msgspec

from benchmarks import report, scale
from relight._base.checksums import BLOCK_SIZE, DIGEST_SIZE, digest
from relight._base.tree import walk
from relight._native import agreement, commits, committer, coverage, partitioner, schema, stager
from relight._native.copy_set import Copy, CopySet
from relight._native.file_packer import pack
from relight._native.ledger import Ledger
from relight._native.reader import NativeSource
from relight._run.fetcher import nearest_first
from relight._run.peers import parts_to_copy
from relight._run.resume_candidates import Portion, RootLocation
from relight._run.sites import Site
from relight._source.stored_tensors import StoredTensor
from relight._storage import locate

PER_NODE = 8
LOST, PEER = range(PER_NODE), range(PER_NODE, 2 * PER_NODE)  # The second node has the copies of the first.
ATTEMPT = schema.new_attempt()


def agree(leaders):
    """Returns the layout, who stores each tree, and the hashes of each rank's trees."""
    digests, geometries = [], []
    for rank in range(len(leaders)):
        captured = scale.captured_by(rank, len(leaders))
        inventory = partitioner.inventory(captured, rank)
        digests.append({name: digest(tree) for name, tree in captured.trees.items()})
        geometries.append(msgspec.msgpack.encode(inventory.geometries))
    catalogs = [(list(range(len(leaders))), msgspec.msgpack.encode(inventory.catalog))]
    plan = msgspec.msgpack.decode(agreement.judge_catalogs(catalogs, geometries), type=partitioner.Partition)
    return plan.layout, partitioner.choose_holders(digests, leaders), digests


def write_node(folder, node, leaders, layout, holders, alike):
    """Writes a node's indexes and root. Returns the files of its ranks."""
    folder.create()
    files, receipts = {}, [committer.Receipt(0, "", 0)] * len(leaders)
    for rank in node:
        captured = scale.captured_by(rank, len(leaders))
        files[rank] = [
            schema.File(
                schema.data_name(packed.component, ATTEMPT, rank, number, False),
                packed.size,
                bytes(DIGEST_SIZE * math.ceil(packed.size / BLOCK_SIZE)),
                packed.chunks,
            )
            for number, packed in enumerate(
                pack(captured, partitioner.own_parts(captured, layout, rank, node), (), stager.FILE_SIZE)
            )
        ]
        own = [name for name in captured.trees if partitioner.holder_for(holders[name], rank) == rank]
        index = committer.encode_index({name: captured.trees[name] for name in own}, files[rank])
        folder.write(schema.index_name(ATTEMPT, rank), index)
        receipts[rank] = committer.Receipt(len(index), digest(index).hex(), 0)
    staged = stager.Staged([], None, None, {}, holders, layout, False)
    with contextlib.closing(Ledger(folder, folder.child, None)) as ledger:
        to = committer.Destination(folder=folder, leaders=leaders, ledger=ledger, attempt=ATTEMPT, sequence=1)
        committer.publish_root(staged, committer.Label(step=1), to, committer.Receipts(receipts, alike), node[0])
    return files


def copying(leaders, layout, files):
    rank = PEER[3]
    began = time.process_time()
    writers = parts_to_copy(leaders, 2, rank)
    travelling = [
        file
        for writer in writers
        for file in files[writer]
        if not coverage.holds_all(layout, schema.parse(file.chunks, list[schema.Chunk], ""), writer, set(PEER))
    ]
    seconds = time.process_time() - began
    own_share = 12 * sum(map(math.prod, scale.shapes().values())) / len(leaders)
    return {
        "copies: ranks that a rank reads from": len(writers),
        "copies: bytes received, in own shards": sum(file.size for file in travelling) / own_share,
        "copies: planning the first, s": seconds,
    }


def resuming(run, leaders):
    """Finds where each byte of a rank's state is, when its node is new and every other has its parts and copies."""
    rank, size, roots_read = LOST[3], len(leaders), []
    portions = []
    for leader in range(PER_NODE, size, PER_NODE):
        node, before = tuple(range(leader, leader + PER_NODE)), tuple(range(leader - PER_NODE, leader))
        portions.append(Portion(RootLocation(0, leader, (), schema.ROOT), node, node))
        portions += [Portion(RootLocation(0, leader, (), schema.peer_name(ATTEMPT, w)), before, (w,)) for w in before]

    def read_root(portion):
        roots_read.append(portion.location)
        return commits.read_commit(run.child(str(portion.node[0])))

    began = time.process_time()
    nearest = nearest_first(portions, [Site(run, leaders)], rank)
    copies = [Copy(portion.node, portion.writers, functools.partial(read_root, portion)) for portion in nearest]
    source = NativeSource(CopySet(copies, size))
    source.generators(rank)
    for _, stored in walk([source.tree(name, rank) for name in source.components]):
        if isinstance(stored, StoredTensor):
            for box in scale.boxes(stored.shape, rank, size):
                assert sum(piece.box.overlap(box).numel for piece in stored.pieces(box)) == box.numel
    return {
        "resume: nodes asked": len({location.leader for location in roots_read}),
        "resume: roots read": len(roots_read),
        "resume: indexes read": len(source.indexes._indexes),
        "resume: planning, s": time.process_time() - began,
    }


def simulate(run, size):
    leaders = [rank - rank % PER_NODE for rank in range(size)]
    layout, holders, digests = agree(leaders)
    began = time.process_time()
    alike = committer.alike_trees(holders, digests, [0] * size)
    figures = {"save: rank 0's extra work, s": time.process_time() - began}
    files = {}
    for node in (LOST, PEER):
        files |= write_node(run.child(str(node[0])), node, leaders, layout, holders, alike)
    return figures | copying(leaders, layout, files) | resuming(run, leaders)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 256, 512, 1024])
    figures = {}
    for size in parser.parse_args().ranks:
        with tempfile.TemporaryDirectory() as run:
            figures[size] = simulate(locate(run, None), size)
    print(f"{'SIMULATION, 70B; ranks:':40}" + "".join(f"{size:>10}" for size in figures))
    for row in next(iter(figures.values())):
        print(f"{row:40}" + "".join(f"{own[row]:10.4g}" for own in figures.values()))
    report.record("scale_nodes", {"simulation": True, "ranks": figures})


if __name__ == "__main__":
    main()
