"""What saves and restores ask of an accelerator, counted on the simulated one."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import simulator
from support.device_checks import CHECKS, assert_equal, copied, tensors_of, train, training_state

import relight
from relight._storage.local_files import LocalWriter

pytestmark = simulator.needed

MIB = 1 << 20
ORDERING_CHECKS = ("a_save_has_the_values", "a_restore_comes_after", "a_copy_that_raises")


def test_taking_out_any_one_synchronisation_fails_a_check(ranks, tmp_path):
    def job():
        device = simulator.install()
        lines = {}
        for name in CHECKS:
            if name.startswith(ORDERING_CHECKS):
                torch.sim.waits.clear()
                CHECKS[name](device, tmp_path / name)
                lines[name] = set(torch.sim.waits)

        def fails(name, line):
            torch.sim.synchronize()
            with mock.patch.object(torch.sim, "left_out", {line}):
                try:
                    CHECKS[name](device, tmp_path / f"{name} without {line}")
                except AssertionError:
                    return True
            return False

        everything = set().union(*lines.values())
        return {line: any(fails(name, line) for name in lines if line in lines[name]) for line in everything}

    [is_missed] = ranks.run(1, job)
    # A snapshot has three, a streamed save two, and a restore three.
    assert list(is_missed.values()) == [True] * 8, is_missed


def test_each_byte_moves_once_with_no_blocking_copy_and_few_waits(ranks, tmp_path):
    def job():
        device = simulator.install()
        tensors = {"small": [torch.ones(100, device=device) for _ in range(100)]}
        tensors["large"] = torch.ones(2560, 2048, device=device).t()
        size = 100 * 400 + 20 * MIB
        counts = {}
        for way, options in {"snapshot": {}, "streamed": {"background": False}}.items():
            with simulator.counting() as counts[way], relight.Checkpointer(tmp_path / way, tensors, **options) as saver:
                saver.save(1)
                saver.save(2)
            assert (counts[way]["bytes to host"], counts[way]["bytes to device"]) == (2 * size, 0)
        with simulator.counting() as counts["restore"]:
            relight.restore(tensors, tmp_path / "snapshot")
        assert (counts["restore"]["bytes to host"], counts["restore"]["bytes to device"]) == (0, size)
        assert not torch.sim.pinned
        return counts

    [counts] = ranks.run(1, job)
    assert [each["blocking copies"] for each in counts.values()] == [0, 0, 0]
    assert [each["streams"] for each in counts.values()] == [1, 0, 0]
    assert (counts["snapshot"]["syncs"], counts["snapshot"]["pins"]) == (2, 1)
    assert counts["streamed"]["syncs"] == 2 * (1 + 7)  # One at the start, and one for each block.
    assert counts["restore"]["syncs"] <= 2 + 7
    assert counts["snapshot"]["largest allocation"] <= 16 * MIB
    assert counts["streamed"]["largest allocation"] <= 4 * MIB
    assert counts["restore"]["largest allocation"] <= 8 * MIB


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_with_overlap_training_waits_for_nothing_and_a_file_is_written_once_it_has_arrived(ranks, tmp_path, optimizer):
    def job():
        state = training_state(simulator.install(), 0, optimizer)
        state = {"first": state["model"][0], "second": state["model"][2]} | state
        first_is_written = threading.Event()
        waiters = []
        wait, write = torch.sim.Event.synchronize, LocalWriter.write

        def wait_for_the_disk_too(event):
            waiters.append(threading.current_thread().name)
            assert len(waiters) <= 2 or first_is_written.wait(30)
            wait(event)

        def write_and_tell(writer, *args):
            write(writer, *args)
            first_is_written.set()

        with relight.Checkpointer(tmp_path, state, overlap=True) as checkpointer:
            train(state, range(1))
            checkpointer.save(1)
            expected = copied(train(state, range(1)))
            checkpointer.wait()
            with (
                mock.patch("relight._torch.transfers._BATCH", 1),
                mock.patch.object(torch.sim.Event, "synchronize", wait_for_the_disk_too),
                mock.patch.object(LocalWriter, "write", write_and_tell),
            ):
                checkpointer.save(2)
                train(state, range(1))
                checkpointer.wait()
        assert len(waiters) > 2 and set(waiters) == {"relight-copy"}
        relight.restore(state, tmp_path)
        assert_equal(tensors_of(state), expected)

    ranks.run(1, job)


def test_an_overlapped_copy_that_fails_commits_nothing_and_lets_training_go_on(ranks, tmp_path):
    def job():
        state = training_state(simulator.install(), 0, fused=True)
        train(state, range(1))
        with relight.Checkpointer(tmp_path, state, overlap=True) as checkpointer:
            with mock.patch("torch._foreach_copy_", side_effect=RuntimeError("the device fell off")):
                checkpointer.save(1)
                train(state, range(1))
                with pytest.raises(RuntimeError, match="fell off"):
                    checkpointer.wait()
            checkpointer.save(2)

    ranks.run(1, job)
    assert [checkpoint.step for checkpoint in relight.list_checkpoints(tmp_path)] == [2]


def test_a_state_on_two_devices_comes_back_with_both_generators(ranks, tmp_path):
    def job():
        simulator.install()
        devices = ["sim:0", "sim:1", "cpu"]
        for way, options in {"snapshot": {}, "streamed": {"background": False}}.items():
            saved = {"parts": [torch.randn(5, device=device) for device in devices]}
            with relight.Checkpointer(tmp_path / way, saved, **options) as checkpointer:
                checkpointer.save(1)
            live = {"parts": [torch.randn(5, device=device) for device in devices]}
            following = [part.clone() for part in live["parts"]]
            assert relight.restore(live, tmp_path / way, rng=True).exact
            assert_equal(live, saved)
            assert_equal([torch.randn(5, device=device) for device in devices], following)

    ranks.run(1, job)


def test_ddp_resumes_exactly_and_each_rank_copies_only_its_share_from_only_its_device(ranks, tmp_path):
    def job():
        device = simulator.install(dist.get_rank())

        def new_state(seed):
            state = training_state(device, seed + dist.get_rank())
            return state | {"model": torch.nn.parallel.DistributedDataParallel(state["model"])}

        unbroken = train(new_state(0), range(3))
        for way, options in {"at once": {}, "overlap": {"overlap": True}}.items():
            state = new_state(0)
            with simulator.counting() as counts, relight.Checkpointer(tmp_path / way, state, **options) as checkpointer:
                train(state, range(3), lambda step: step == 2 and checkpointer.save(step))
            state = new_state(2)
            with relight.Checkpointer(tmp_path / way, state) as checkpointer:
                assert checkpointer.resume().exact
            assert_equal(train(state, range(1)), unbroken)
        assert torch.sim.contexts == {dist.get_rank()}
        return counts["bytes to host"], sum(tensor.nbytes for tensor in unbroken.values() if not tensor.is_cpu)

    (first, size), (second, _) = ranks.run(2, job)
    assert size <= first + second < 1.5 * size


def test_shards_are_saved_from_where_they_are_even_if_their_mesh_is_elsewhere(ranks, tmp_path):
    def job():
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        device = simulator.install(dist.get_rank())
        mesh = init_device_mesh("sim", (2,))

        def new_state(value):
            on_device = DTensor.from_local(torch.full((2, 3), value + dist.get_rank(), device=device), mesh, [Shard(0)])
            # This is what FSDP2's CPU offload makes.
            return {
                "x": on_device,
                "offloaded": DTensor(on_device.to_local().cpu(), on_device._spec, requires_grad=False),
            }

        saved, live = new_state(1.0), new_state(5.0)
        with relight.Checkpointer(tmp_path, saved) as checkpointer:
            checkpointer.save(1)
        relight.restore(live, tmp_path)
        assert_equal([each.to_local() for each in live.values()], [each.to_local() for each in saved.values()])

    ranks.run(2, job)
    stored = relight.open(tmp_path)
    assert relight.load(stored)["offloaded"][:, 0].tolist() == [1, 1, 2, 2]
    assert [stored._source.tree(name, 0).device for name in ("x", "offloaded")] == ["sim", "cpu"]


def test_a_meta_model_under_fsdp2s_cpu_offload_becomes_real_on_the_host(ranks, tmp_path):
    saved = training_state(torch.device("cpu"), 0)
    expected = train(saved, range(1))
    relight.save(saved, tmp_path / "saved")

    def job():
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        device = simulator.install()
        model = training_state(torch.device("meta"), 0)["model"]
        fully_shard(model, mesh=dist.init_device_mesh("sim", (1,)), offload_policy=CPUOffloadPolicy(pin_memory=False))
        live = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        relight.restore(live, tmp_path / "saved", device=device)
        return {name: getattr(value, "_local_tensor", value) for name, value in tensors_of(live).items()}

    assert_equal(ranks.run(1, job), [expected])
