"""`memory=` and `copies=` on several ranks. Ranks with different Memory folders stand for nodes."""

import errno
import os
import shutil
import threading
import warnings

import torch
import torch.distributed as dist
from support.layouts import assert_equal, build, train, whole
from support.snapshots import crashing, steps_in

import relight
from relight._run.memory import copies
from relight._run.peers import Peers


def live(last, layout, run, memory, noted=(), **options):
    """Resumes, trains up to `last` and crashes. Returns the report, and the values at the `noted` steps."""
    state = build(layout) | {"cursor": {"rank": dist.get_rank()}}
    values = {}
    with crashing(run, state, memory, signals=(), timeout=60, **options) as checkpointer:
        with warnings.catch_warnings(record=True):
            restored = checkpointer.resume()
        assert state["cursor"] == {"rank": dist.get_rank()}
        for step in range(restored.step + 1, last + 1):
            train(state)
            if step in noted:
                values[step] = whole(state)
            checkpointer.maybe_save(step)
    dist.barrier()
    return restored, values


def wipe(*folders):
    if dist.get_rank() == 0:
        for folder in folders:
            shutil.rmtree(folder)
    dist.barrier()


def test_nodes_can_be_lost_one_after_another_and_come_back_under_other_ranks(ranks, tmp_path):
    def job(layout, **options):
        copies._PATIENCE = 60  # On a busy machine, snapshots would otherwise be left out.
        rank = dist.get_rank()
        run, a, b, c, d = (tmp_path / layout / name for name in ("run", "a", "b", "c", "d"))
        expected = whole(train(build(layout), 5))
        options |= {"every": 2, "copies": 2}
        _, values = live(3, layout, run, (a, a, b)[rank], [2], **options)
        wipe(a)
        restored, _ = live(4, layout, run, (b, c, c)[rank], **options)
        assert (restored.step, restored.exact) == (3, True)
        wipe(b)
        restored, last_values = live(5, layout, run, (d, c, d)[rank], [5], **options)
        assert (restored.step, restored.exact) == (4, True) and not restored.path.startswith(str(run))
        assert_equal(last_values[5], expected, layout)

        # The durable checkpoints were written from the slots, and hold no more than one from the live state does.
        state = build(layout, seed=5) | {"cursor": {"rank": -1}}
        relight.restore(state, run / "step-00000002")
        assert_equal(whole(state), values[2], layout)
        relight.save(state, tmp_path / layout / "plain")
        sizes = [
            sum(file.stat().st_size for file in folder.glob("[mo]*.safetensors"))
            for folder in (run / "step-00000002", tmp_path / layout / "plain")
        ]
        assert sizes[0] == sizes[1]

        return expected

    found, *_ = ranks.run(3, lambda: {"ddp": job("ddp", overlap=True), "fsdp2": job("fsdp2")})
    for layout, expected in found.items():  # One process takes over from the three, on one of their nodes.
        state = build("plain", seed=9)
        run, memory = tmp_path / layout / "run", tmp_path / layout / "c"
        with crashing(run, state, memory) as checkpointer, warnings.catch_warnings(action="ignore"):
            assert checkpointer.resume(strict=False).step == 5
        assert_equal(whole(state), expected, layout)


def test_with_too_many_nodes_lost_the_run_goes_back_to_its_checkpoint_and_says_why(ranks, tmp_path):
    def job():
        memory = tmp_path / str(dist.get_rank())
        _, values = live(4, "fsdp2", tmp_path / "run", memory, [4], every=lambda step: step == 2)
        wipe(tmp_path / "1")
        restored, again = live(4, "fsdp2", tmp_path / "run", memory, [4])
        assert (restored.step, restored.exact) == (2, True) and "too many nodes" in restored.notes[0]
        assert_equal(again[4], values[4])

        # Here the ranks share their memory and not their disks, so a slot lacks what its rank has to write durably.
        disk = tmp_path / "disks" / str(dist.get_rank())
        _, values = live(3, "ddp", disk, tmp_path / "shared", [2], every=2, each_node=True)
        assert live(0, "ddp", disk, tmp_path / "shared", each_node=True)[0].step == 3
        assert torch.equal(relight.open(disk).read("model")["head.weight"], values[2]["head.weight"])

    ranks.run(2, job)


def test_a_peer_that_is_slow_or_has_no_room_holds_no_step_up(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        memory = tmp_path / str(rank)
        gate = threading.Event()
        slow_steps = [2]
        copy = Peers.copy

        def slow_copy(peers, folder, *arguments):
            assert rank == 0 or int(folder.name[5:]) not in slow_steps or gate.wait(60)
            copy(peers, folder, *arguments)

        def no_room(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        Peers.copy = slow_copy
        state = {"x": torch.zeros(3)}
        with crashing(tmp_path / "run", state, memory, every=4, copies=2, signals=()) as checkpointer:
            for step in range(1, 6):
                copies._PATIENCE = 60 if step == 1 else 0.01
                state["x"].fill_(10 * step + rank)
                checkpointer.maybe_save(step)
                checkpointer.wait()
            assert steps_in(memory) == [1, 2]  # The one before stays until its successor is on both nodes.
            assert relight.load(tmp_path / "run", rank=1)["x"][0] == 41
            gate.set()
            while steps_in(memory) == [1, 2]:
                step += 1
                checkpointer.maybe_save(step)
                checkpointer.wait()
            assert steps_in(memory) == [2, step]

        dist.barrier()
        gate.clear()  # What a job has resumed from stays just as long.
        copies._PATIENCE = 0.01
        with crashing(tmp_path / "run", state, memory, copies=2, signals=()) as checkpointer:
            checkpointer.resume()
            slow_steps.append(step + 1)
            for later in (step + 1, step + 2):
                checkpointer.maybe_save(later)
                checkpointer.wait()
            assert steps_in(memory) == [step, step + 1]
            dist.barrier()
            gate.set()

        with crashing(tmp_path / "full", state, memory / "full", every=2, signals=()) as checkpointer:
            checkpointer.maybe_save(1)
            checkpointer.wait()
            if rank == 1:
                os.posix_fallocate = lambda fd, *_: "spare" in os.readlink(f"/proc/self/fd/{fd}") and no_room()
            with warnings.catch_warnings(record=True) as warned:
                assert checkpointer.maybe_save(2)
        assert steps_in(memory / "full") == [1] and relight.open(tmp_path / "full").step == 2
        return [str(warning.message)[:18] for warning in warned]

    assert ranks.run(2, job) == [["Rank 1 has no room"], []]
