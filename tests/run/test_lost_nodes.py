"""A checkpoint can be restored if each of its parts is somewhere. Ranks with different folders stand for nodes."""

import shutil
import threading
import warnings

import msgspec
import pytest
import torch
import torch.distributed as dist
from support.commands import relight_says
from support.folders import data_file, flip_bit, step_folder, steps
from support.layouts import assert_equal, build, train, whole

import relight
from relight._native import commits
from relight._native.copier import Copier
from relight._run.peers import Peers, parts_to_copy
from relight._storage import locate


def on_nodes(folder, state, **options):
    return relight.Checkpointer(folder, state, each_node=True, signals=(), timeout=60, **options)


def saved(folder, layout, **options):
    """Saves step 1. Returns its values, and those of the step after it."""
    state = train(build(layout)) | {"cursor": {"shard": dist.get_rank()}}
    with on_nodes(folder, state, **options) as checkpointer:
        checkpointer.save(1)
    return whole(state), whole(train(state))


def resumed(folder, layout, with_cursor=True, **options):
    state = build(layout, seed=7) | ({"cursor": {"shard": -1}} if with_cursor else {})
    with on_nodes(folder, state, **options) as checkpointer, warnings.catch_warnings(record=True):
        return state, checkpointer.resume()


def assert_goes_on_exactly(folder, layout, expected, **options):
    state, restored = resumed(folder, layout, **options)
    assert (restored.step, restored.exact, state["cursor"]) == (1, True, {"shard": dist.get_rank()}), restored
    assert_equal(whole(train(state)), expected, layout)
    return restored


def on_first(action, *arguments):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*arguments)
    dist.barrier()


def test_every_rank_gets_its_own_part_wherever_that_is(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        for layout in ("ddp", "pipeline"):
            disks = [tmp_path / layout / name for name in ("a", "b", "new")]
            _, expected = saved(disks[rank // 2], layout, copies=2)
            assert_goes_on_exactly(disks[rank % 2], layout, expected)  # The ranks are grouped in another way.
            on_first(shutil.rmtree, disks[0])
            restored = assert_goes_on_exactly(disks[min(rank + 1, 2)], layout, expected)
            assert "step 1 has fewer copies than before, since the node of rank 1" in " ".join(restored.notes)

    ranks.run(4, job)
    # A replica didn't travel, while a shard did. So the node that is left holds all of both checkpoints.
    for layout, writers in (("ddp", {"2", "3"}), ("pipeline", {"0", "1", "2", "3"})):
        folder = step_folder(tmp_path / layout / "b", 1)
        assert {path.name.split("-")[2] for path in folder.glob("optimizer-*")} <= writers
        assert "ok" in relight_says("verify", folder.parent)
        assert relight.load(folder, rank=1)["cursor"] == {"shard": 1}


def test_nodes_between_which_gloo_cant_connect_fetch_through_the_store(ranks, tmp_path):
    def job():
        def refuse(*_):
            raise RuntimeError("Connection refused")

        rank = dist.get_rank()
        state = {"w": torch.arange(1_500_000.0) + rank}
        with on_nodes(tmp_path / str(rank), state) as checkpointer:
            checkpointer.save(1)
        expected = state["w"].clone()
        state["w"].zero_()
        dist.ProcessGroupGloo = refuse
        with on_nodes(tmp_path / str(1 - rank), state) as checkpointer:
            assert checkpointer.resume().exact and torch.equal(state["w"], expected)

    ranks.run(2, job)


def test_after_a_node_is_replaced_the_first_step_is_saved_so_that_another_may_go(ranks, tmp_path):
    def job():
        rank, state = dist.get_rank(), {"w": torch.full((3,), float(dist.get_rank()))}
        for step, lost in enumerate("010"):
            with on_nodes(tmp_path / str(rank), state, every=100, copies=2) as checkpointer:
                assert checkpointer.resume().step == step and state["w"][0] == rank
                if step == 0:
                    checkpointer.save(1)
                else:
                    assert checkpointer.maybe_save(step + 1) and not checkpointer.maybe_save(step + 2)
            on_first(shutil.rmtree, tmp_path / lost)

    ranks.run(2, job)


def test_losing_the_other_node_too_before_any_save_is_not_taken_for_a_new_run(ranks, tmp_path):
    def job():
        disk = tmp_path / str(dist.get_rank())

        def life(saves):
            with on_nodes(disk, {"w": torch.ones(3)}, copies=2) as checkpointer:
                step = checkpointer.resume().step
                if saves:
                    checkpointer.save(step + 1)
            return step

        life(saves=True)
        on_first(shutil.rmtree, tmp_path / "0")
        assert life(saves=False) == 1
        on_first((tmp_path / "1").rename, tmp_path / "away")
        with pytest.raises(relight.CheckpointNotFoundError, match=r"Bring back.*delete .*0/_relight-elsewhere"):
            life(saves=False)
        on_first(shutil.rmtree, tmp_path / "1")
        on_first((tmp_path / "away").rename, tmp_path / "1")
        assert life(saves=True) == 1
        assert not (disk / "_relight-elsewhere").exists()

    ranks.run(2, job)


def test_buffers_that_differ_travel_without_the_replicas_beside_them(ranks, tmp_path):
    def job():
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256))
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        wrapped(torch.full((4, 256), dist.get_rank() + 1.0))
        with on_nodes(tmp_path / str(dist.get_rank()), {"model": wrapped}, copies=2) as checkpointer:
            checkpointer.save(1)
        return model[1].running_mean

    means = ranks.run(2, job)
    assert 0 < sum(path.stat().st_size for path in step_folder(tmp_path / "1", 1).glob("model-*-0-?.*")) < 20_000
    assert torch.equal(relight.load(tmp_path / "1", rank=0)["model"]["1.running_mean"], means[0])


def test_damage_is_made_up_for_by_the_next_copy_or_by_a_replica(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        for layout, copies in (("ddp", 1), ("fsdp2", 2)):
            disk = tmp_path / layout / str(rank)
            _, expected = saved(disk, layout, copies=copies)
            component = ("model", "optimizer")[rank]
            flip_bit(next(step_folder(disk, 1).glob(f"{component}-*-{rank}-0.*")))
            restored = assert_goes_on_exactly(disk, layout, expected)
            assert sum("fails its checksum" in note for note in restored.notes) == 2
        (step_folder(disk, 1) / "checkpoint.json").write_text("" if rank else "{}")
        on_first(flip_bit, next(step_folder(disk, 1).glob("model-*-1-0.*")))
        with pytest.raises(relight.CorruptCheckpointError, match="Every checkpoint"):
            resumed(disk, layout)

    ranks.run(2, job)


def test_without_copies_a_lost_node_gets_replicas_and_nothing_that_was_anothers_own(ranks, tmp_path):
    def job():
        rank = dist.get_rank()
        values = {}
        for layout in ("ddp", "zero", "fsdp2"):
            values[layout], _ = saved(tmp_path / layout / str(rank), layout)
            on_first(shutil.rmtree, tmp_path / layout / "0")
        for layout in ("zero", "fsdp2"):
            with pytest.raises(relight.CheckpointNotFoundError, match="Step 1 lacks what rank 0 wrote"):
                resumed(tmp_path / layout / str(rank), layout)
        disk = tmp_path / "ddp" / str(rank)
        with pytest.raises(relight.CheckpointError, match=r"cursor +differs between the 2 ranks.*are lost"):
            resumed(disk, "ddp")
        state, restored = resumed(disk, "ddp", with_cursor=False)
        assert_equal(whole(state), values["ddp"])
        assert not restored.exact and "what rank 0 saved is lost" in " ".join(restored.notes)
        if rank == 1:  # The release didn't say which trees were alike.
            shutil.copytree(disk, tmp_path / "release" / "1")
            rewrite_root(step_folder(tmp_path / "release" / "1", 1), alike={})
        drawn = torch.rand(1).item()
        _, restored = resumed(tmp_path / "release" / str(rank), "ddp")
        assert any("cursor" in note and "rank 0 now has another rank's" in note for note in restored.notes)
        return drawn

    assert len(set(ranks.run(2, job))) == 2
    for layout in ("zero", "fsdp2"):
        assert "What rank 0 wrote is not there" in relight_says("verify", tmp_path / layout / "1", code=1)
    with pytest.raises(relight.CheckpointNotFoundError, match="lacks the values of rank 0"):
        relight.load(tmp_path / "ddp" / "1", rank=0)
    with pytest.raises(relight.CheckpointNotFoundError, match="lacks some or all of optimizer"):
        relight.open(tmp_path / "zero" / "1").read("optimizer")


def test_a_lost_ranks_loader_goes_on_with_its_own_share_from_the_place_of_another(ranks, tmp_path):
    def job():
        def new_state():
            samples = list(range(30))
            loader = torch.utils.data.DataLoader(samples, 2, sampler=torch.utils.data.DistributedSampler(samples))
            return {"loader": relight.resumable(loader)}

        torch.manual_seed(dist.get_rank())
        disk, state = tmp_path / f"{dist.get_rank()} of {dist.get_world_size()}", new_state()
        batches = iter(state["loader"])
        next(batches)
        with on_nodes(disk, state) as checkpointer:
            checkpointer.save(1)
        on_first(shutil.rmtree, disk)
        state = new_state()
        with on_nodes(disk, state) as checkpointer, warnings.catch_warnings(record=True):
            assert not checkpointer.resume().exact
        assert [batch.tolist() for batch in state["loader"]] == [batch.tolist() for batch in batches]

    ranks.run(2, job)
    ranks.run(3, job)


def test_a_sharded_mirror_is_a_run_like_any_other(ranks, tmp_path):
    mirror = tmp_path / "mirror"

    def job():
        disk = tmp_path / str(dist.get_rank())
        values, expected = saved(disk, "fsdp2", mirror=mirror)
        # The release didn't say which trees were alike.
        root = step_folder(mirror / f"node-{dist.get_rank()}", 1)
        rewrite_root(root, alike={})
        dist.barrier()
        state = build("fsdp2", seed=7)
        assert relight.restore(state, mirror).exact
        assert_equal(whole(state), values)
        assert_goes_on_exactly(tmp_path / "one-new-node", "fsdp2", expected, mirror=mirror)
        return values

    values, _ = ranks.run(2, job)
    newest = relight.open(mirror)
    assert newest.path == str(step_folder(mirror, 1)) and steps(mirror) == [1]
    newest.record({"loss": 0.5})
    assert relight.open(newest.path).metrics == {"loss": 0.5}
    assert [each.step for each in relight.follow(mirror, timeout=0)] == [1]
    relight_says("verify", mirror)
    relight_says("convert", mirror, tmp_path / "weights", "--to", "safetensors")
    state = build("plain", seed=7)
    relight.restore({"model": state["model"]}, tmp_path / "weights")
    assert torch.equal(state["model"].embedding.weight, values["embedding.weight"])
    for options in ({"directory": tmp_path / "alone", "mirror": mirror}, {"directory": mirror}):
        state = build("plain", seed=7)
        with relight.Checkpointer(state=state, **options) as checkpointer, pytest.warns(match="saved by 2 ranks"):
            checkpointer.resume()
        assert_equal(whole(state), values)

    flip_bit(data_file(step_folder(mirror / "node-1", 1)))
    assert "node-1" in relight_says("verify", mirror, code=1)
    shutil.rmtree(mirror / "node-1")
    assert "lacks values of some tensors" in relight_says("verify", mirror, code=1)
    assert steps(mirror) == []


def test_a_mirror_on_each_nodes_own_disk_is_found_after_the_nodes_swap_ranks(ranks, tmp_path):
    def job():
        rank, state = dist.get_rank(), {"w": torch.full((3,), float(dist.get_rank()))}

        def on_host(host):
            return on_nodes(tmp_path / str(host) / "run", state, mirror=tmp_path / str(host) / "mirror")

        def assert_resumes_from_mirror(host):
            shutil.rmtree(tmp_path / str(host) / "run", ignore_errors=True)
            state["w"].fill_(-1)
            with on_host(host) as checkpointer:
                assert checkpointer.resume().exact and state["w"][0] == rank

        with on_host(rank) as checkpointer:
            checkpointer.save(1)
        dist.barrier()
        assert_resumes_from_mirror(1 - rank)
        # A job that had swapped would have mirrored the step again, so that one path has other parts on each host.
        mirror = tmp_path / str(rank) / "mirror"
        dist.barrier()
        shutil.copytree(step_folder(mirror / f"node-{rank}", 1), step_folder(mirror / f"node-{1 - rank}", 1))
        shutil.rmtree(step_folder(mirror / "node-0", 1))
        dist.barrier()
        assert_resumes_from_mirror(1 - rank)

    ranks.run(2, job)


def test_what_departed_nodes_have_mirrored_is_pruned_with_the_rest(ranks, tmp_path):
    mirror = tmp_path / "mirror"

    def train_on(disk, losses):
        state = {"w": torch.ones(3)}
        with on_nodes(tmp_path / disk, state, mirror=mirror, keep=[1, relight.Best("loss")]) as checkpointer:
            with warnings.catch_warnings(action="ignore"):
                first = checkpointer.resume().step + 1
            for step, loss in enumerate(losses, first):
                checkpointer.save(step, metrics={"loss": loss})

    def job():
        train_on(f"three-{dist.get_rank()}", [1.0, 2.0])
        dist.barrier()
        train_on(f"two-{dist.get_rank() // 2}", [3.0])

    ranks.run(3, job)
    assert steps(mirror) == [1, 3] and steps(mirror / "node-1") == [1]
    relight_says("verify", mirror)
    with on_nodes(tmp_path / "reader", {"w": torch.ones(3)}, mirror=mirror, keep=1) as checkpointer:
        with pytest.warns(match="saved by 3 ranks"):
            checkpointer.resume()
        checkpointer.record(3, {"accuracy": 0.5})
    assert steps(mirror) == [1, 3]  # A start that has saved nothing prunes nothing.
    assert relight.open(mirror).metrics == {"loss": 3.0, "accuracy": 0.5}
    train_on("one", [0.5])
    assert steps(mirror) == [4] and not list(mirror.glob("node-*/step-*"))


def rewrite_root(folder, **fields):
    commit = commits.read_commit(locate(folder))
    commits.publish(commit.folder, msgspec.structs.replace(commit.root, **fields), commit.data)


@pytest.mark.parametrize("kind", ["mirror", "copies"])
def test_a_slow_node_holds_up_no_save_and_a_whole_step_stays(ranks, tmp_path, kind):
    options = {"mirror": {"mirror": tmp_path / "mirror"}, "copies": {"copies": 2}}[kind]
    owner, method = {"mirror": (Copier, "copy_files"), "copies": (Peers, "copy")}[kind]
    what_outlives_node_0 = tmp_path / ("mirror" if kind == "mirror" else "1")

    def restorable_step():
        checkpoints = reversed(relight.list_checkpoints(what_outlives_node_0))
        for checkpoint in checkpoints:
            try:
                return [int(relight.load(checkpoint, rank=rank)["w"][0]) for rank in (0, 1)]
            except relight.CheckpointNotFoundError:
                continue
        return None

    def job():
        rank, state = dist.get_rank(), {"w": torch.zeros(3)}
        disk = tmp_path / str(rank)

        def save(checkpointer, step):
            state["w"].fill_(10 * step + rank)
            checkpointer.save(step)
            checkpointer.wait()

        with on_nodes(disk, state, keep=1, **options) as checkpointer:
            save(checkpointer, 1)
        gate, copy = threading.Event(), getattr(owner, method)
        if rank == 1:
            setattr(owner, method, lambda *arguments: gate.wait() and copy(*arguments))
        with on_nodes(disk, state, keep=1, **options) as checkpointer:
            checkpointer.resume()
            try:
                for step in range(2, 8):
                    save(checkpointer, step)
                    assert len(steps(disk)) <= 3 and len(steps(tmp_path / "mirror" / f"node-{rank}")) <= 4
                    assert restorable_step() == [10, 11]
                dist.barrier()
            finally:
                gate.set()
        dist.barrier()
        assert restorable_step() == [70, 71]
        assert steps(disk) == [7] and (kind == "copies" or steps(tmp_path / "mirror" / f"node-{rank}") == [7])

    ranks.run(2, job)


def test_losing_too_many_nodes_goes_back_and_says_why(ranks, tmp_path):
    def job():
        rank, state = dist.get_rank(), {"w": torch.full((3,), float(dist.get_rank()))}
        disk, mirror = tmp_path / str(rank), tmp_path / "mirror"
        with on_nodes(disk, state, mirror=mirror) as checkpointer:
            checkpointer.save(1, metrics={"loss": 3.0})
        keep = [1, relight.Best("loss")]
        with on_nodes(disk, state, keep=keep) as checkpointer:
            checkpointer.resume()
            checkpointer.save(2, metrics={"loss": 1.0})
        on_first(shutil.rmtree, disk)
        with on_nodes(disk, state, mirror=mirror, copies=3) as checkpointer:
            with warnings.catch_warnings(record=True) as warned:
                restored = checkpointer.resume()
            checkpointer.record(1, {"accuracy": 0.5})
        assert (restored.step, restored.exact, int(state["w"][0])) == (1, True, rank)
        return restored.notes, [str(warning.message) for warning in warned]

    (notes, warned), (other_notes, other_warned) = ranks.run(2, job)
    assert notes == other_notes and not other_warned
    assert "step 2 lacks what rank 0 wrote: too many nodes have been lost" in notes[0] and notes[0] in warned
    assert any("copies=3 needs as many nodes" in message for message in warned)


def test_a_mirror_that_is_away_stops_a_resume_only_if_the_nodes_lack_a_part(ranks, tmp_path):
    (tmp_path / "mirror").symlink_to(tmp_path / "unmounted")

    def step_after_a_loss(copies):
        disk, state = tmp_path / str(copies) / str(dist.get_rank()), {"w": torch.ones(3)}
        with on_nodes(disk, state, copies=copies) as checkpointer:
            checkpointer.save(1)
        on_first(shutil.rmtree, disk)
        with (
            on_nodes(disk, state, mirror=tmp_path / "mirror") as checkpointer,
            pytest.warns(match="without the mirror"),
        ):
            return checkpointer.resume().step

    def job():
        assert step_after_a_loss(copies=2) == 1
        with pytest.raises(relight.StorageError, match="leads nowhere"):
            step_after_a_loss(copies=1)

    ranks.run(2, job)


def test_a_first_save_that_only_one_node_published_leaves_a_new_run(ranks, tmp_path):
    def job():
        state = {"w": torch.ones(3)}
        disk = tmp_path / str(dist.get_rank())
        with on_nodes(disk, state) as checkpointer:
            checkpointer.save(1)
        on_first((step_folder(disk, 1) / "checkpoint.json").unlink)
        with on_nodes(disk, state) as checkpointer:
            assert checkpointer.resume().path is None
            checkpointer.save(2)
            assert checkpointer.resume(broadcast=True).exact

    with pytest.warns(relight.CheckpointWarning, match="a kill in a run's first save"):
        ranks.run(2, job)


@pytest.mark.parametrize("sizes", [[1, 1], [8] * 16, [3, 1, 2], [1, 4, 4, 2]])
def test_each_part_is_copied_to_as_many_other_nodes_as_asked(sizes):
    leaders = [sum(sizes[:node]) for node, size in enumerate(sizes) for _ in range(size)]
    for copies in (2, 3):
        holders = {rank: [leader] for rank, leader in enumerate(leaders)}
        for rank, leader in enumerate(leaders):
            writers = parts_to_copy(leaders, copies, rank)
            assert len(set(sizes)) > 1 or len(writers) == min(copies, len(sizes)) - 1
            for writer in writers:
                holders[writer].append(leader)
        assert all(len(nodes) == len(set(nodes)) == min(copies, len(sizes)) for nodes in holders.values())
