"""What several ranks hold under one name is compared where it lies, and with `overlap` behind training."""

import threading

import pytest
import torch
import torch.distributed as dist
from support import simulator
from support.folders import held_writes
from support.layouts import assert_equal, build, train

import relight
from relight._native import agreement
from relight._torch.fingerprint import fingerprints


def moments(state):
    """This rank's own optimizer state, copied."""
    optimizer = state["optimizer"].state_dict()["state"]
    own = {f"{number}:{key}": value for number, values in optimizer.items() for key, value in values.items()}
    return {name: torch.as_tensor(getattr(value, "_local_tensor", value)).cpu().clone() for name, value in own.items()}


def first_moments(state):
    return [values["exp_avg"] for values in state["optimizer"].state.values()]


def differing(checkpoint):
    names = relight.open(checkpoint)._source.indexes.layout.differing
    return {name for name in names if name.startswith("optimizer")}


@pytest.mark.parametrize("has_memory", [True, False])
def test_overlap_compares_behind_training_and_saves_what_turns_out_to_differ(ranks, tmp_path, has_memory):
    def job():
        rank = dist.get_rank()
        if rank == 1 and not has_memory:
            agreement.fits_in_memory = lambda size: False
        hashed_by_training = []
        digests = agreement.content_digests

        def watched(tensors):
            if threading.current_thread() is threading.main_thread():
                hashed_by_training.extend(tensor.data_ptr() for tensor in tensors)
            return digests(tensors)

        agreement.content_digests = watched
        state = train(build("ddp"))
        state["optimizer"].param_groups[0]["lr"] = 0.0
        expected = {}
        with relight.Checkpointer(tmp_path, state, overlap=True) as checkpointer:
            # The moments are equal, then differ twice, and then are equal again.
            for step, noise in enumerate([0, rank, rank, 0]):
                for moment in first_moments(state):
                    moment.fill_(step + noise)
                expected[step] = moments(state)
                checkpointer.save(step)
                train(state)
        was_stalled = not {moment.data_ptr() for moment in first_moments(state)}.isdisjoint(hashed_by_training)
        assert was_stalled != has_memory
        for checkpoint in relight.list_checkpoints(tmp_path):
            relight.restore(state, checkpoint)
            assert_equal(moments(state), expected[checkpoint.step])
        return len(first_moments(state))

    count = ranks.run(3, job)[0]
    assert [len(differing(checkpoint)) for checkpoint in relight.list_checkpoints(tmp_path)] == [0, count, count, 0]


def test_a_durable_save_from_a_snapshot_in_memory_has_what_turns_out_to_differ(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        state = train(build("ddp"))
        (node := tmp_path / f"node-{rank // 2}").mkdir(exist_ok=True)
        options = {"overlap": True, "every": 2, "memory": relight.Memory(node)}
        with relight.Checkpointer(tmp_path / "run", state, **options) as checkpointer:
            checkpointer.resume()
            for step in (1, 2):
                checkpointer.wait_snapshot()
                for moment in first_moments(state):
                    moment.fill_(rank * (step - 1))
                checkpointer.maybe_save(step)
            checkpointer.wait()
            expected = moments(state)
            train(state)
            assert checkpointer.resume().path.startswith(str(tmp_path / "node-"))
            assert_equal(moments(state), expected)
        relight.restore(train(state), tmp_path / "run")
        assert_equal(moments(state), expected)

    ranks.run(3, job)


def test_parameters_that_differ_are_checked_for_nan_and_a_failed_comparison_frees_the_step(ranks, tmp_path):
    def job():
        state = train(build("plain"))
        with relight.Checkpointer(tmp_path, state, overlap=True) as checkpointer:
            with pytest.MonkeyPatch.context() as patch, held_writes(patch):
                checkpointer.save(1)
                digests = agreement.content_digests
                if dist.get_rank() == 1:
                    agreement.content_digests = lambda _: 1 / 0
            train(state)
            with pytest.raises((relight.RankError, ZeroDivisionError)):
                checkpointer.wait()
            agreement.content_digests = digests
            if dist.get_rank() == 1:
                for parameter in state["model"].parameters():
                    parameter.data.fill_(torch.nan)
            checkpointer.save(2)

    with pytest.warns(relight.CheckpointWarning, match="NaN"):
        ranks.run(2, job)
    assert [checkpoint.step for checkpoint in relight.list_checkpoints(tmp_path)] == [2]


def test_a_parameter_that_was_unfrozen_after_ddp_was_built_is_no_replica(ranks, tmp_path):
    def job():
        model = torch.nn.Linear(1, 4)  # The weight is as large as the bias, whose place it takes.
        model.weight.requires_grad_(False)
        state = {"model": torch.nn.parallel.DistributedDataParallel(model)}
        model.weight.requires_grad_(True)
        model.bias.requires_grad_(False)
        model.weight.data.fill_(dist.get_rank())  # DDP would never average its gradient.
        relight.save(state, tmp_path)
        relight.restore(state, tmp_path)
        return model.weight.unique().tolist()

    assert ranks.run(2, job) == [[0], [1]]


@simulator.needed
def test_replicas_on_a_device_stay_there(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        device = simulator.install(rank)
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(4))).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        state = {"model": torch.nn.parallel.DistributedDataParallel(model), "optimizer": optimizer}
        state["model"](torch.ones(1, 256).to(device)).sum().backward()
        optimizer.step()
        size = 3 * sum(parameter.nbytes for parameter in model.parameters())
        for overlap in (False, True):
            with relight.Checkpointer(tmp_path / str(overlap), state, overlap=overlap) as checkpointer:
                for step in range(2):
                    with simulator.counting() as counts:
                        checkpointer.save(step)
                        checkpointer.wait()
                assert size / 2 <= counts["bytes to host"] < 1.01 * size / 2
                assert counts["blocking copies"] == 1

                # The change is still queued on the device when the save begins.
                bits = first_moments(state)[2].view(torch.int32)[100, 100:101]
                flip = torch.tensor([rank], dtype=torch.int32).to(device)
                bits.bitwise_xor_(flip)
                checkpointer.save(2)
                expected = moments(state)
                checkpointer.wait_snapshot()
                bits.bitwise_xor_(flip)
            unchanged = [moment.clone() for moment in first_moments(state)]
            relight.restore(state, tmp_path / str(overlap))
            assert_equal(moments(state), expected)
            torch._foreach_copy_(first_moments(state), unchanged)

        with simulator.counting() as counts:
            fingerprints([*first_moments(state), *torch.ones(200, 9).to(device)])
        assert counts["blocking copies"] + counts["syncs"] == 2  # one copy there, and one back

        # Ranks that keep one tensor in different places have to hash it alike.
        relight.save({"optimizer": torch.ones(9).to(device if rank else "cpu")}, tmp_path / "mixed")

    ranks.run(2, job)
    assert [len(differing(tmp_path / name)) for name in ("False", "True", "mixed")] == [1, 1, 0]
