"""Saved on any layout, a run resumes exactly on that one and comes back equal on any other."""

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from support.layouts import LAYOUTS, Net, assert_equal, backward, build, fsdp2, train, whole
from torch.distributed.tensor import DTensor

import relight

ON_FOUR = [name for name in LAYOUTS if name != "plain"]


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """For each layout, a run that four ranks saved at step 2, with its whole values then and two steps later."""
    folder = tmp_path_factory.mktemp("layouts")

    def job():
        values = {}
        for layout in ON_FOUR:
            state = train(build(layout), 2)
            with relight.Checkpointer(folder / layout, state) as checkpointer:
                checkpointer.save(2)
                values[layout] = folder / layout, whole(state), whole(train(state, 2))
        return values

    return ranks.run(4, job)[0]


def test_same_layout_resumes_bit_for_bit(saved, ranks):
    def job():
        for layout, (path, _, later) in saved.items():
            state = build(layout, seed=7)
            with relight.Checkpointer(path, state) as checkpointer:
                restored = checkpointer.resume()
                assert (restored.step, restored.exact, restored.notes) == (2, True, []), layout
                assert_equal(whole(train(state, 2)), later, layout)
                checkpointer.resume()  # into objects that have trained
                assert_equal(whole(train(state, 2)), later, f"{layout} again")

    ranks.run(4, job)


@pytest.mark.parametrize("layout", ON_FOUR)
def test_one_process_takes_any_layout(saved, layout):
    path, values, _ = saved[layout]
    state = build("plain", seed=7)
    assert not relight.restore(state, path).exact
    assert_equal(whole(state), values)
    assert state["model"].head.weight is state["model"].embedding.weight
    net = Net()
    net.load_state_dict(relight.load(path, rank=3)["model"])
    assert_equal(net.state_dict(), state["model"].state_dict())


@pytest.mark.parametrize(
    ("size", "layouts"),
    [(4, ["hsdp", "fsdp2_tp", "pipeline"]), (3, ["zero", "fsdp2", "fsdp1", "fsdp1_orig"]), (2, ["ddp", "tp"])],
)
def test_any_layout_restores_into_any_other(saved, ranks, tmp_path, size, layouts):
    alone = train(build("plain"), 3)
    relight.save(alone, tmp_path)
    sources = {name: entry[:2] for name, entry in saved.items()} | {"plain": (tmp_path, whole(alone))}

    def job():
        for layout in layouts:
            state = build(layout, seed=7)
            for source, (path, values) in sources.items():
                restored = relight.restore(state, path)
                assert (restored.missing, restored.unexpected) == ([], [])
                assert_equal(whole(state), values, f"{source} into {layout}")
            train(state)

    ranks.run(size, job)


@pytest.mark.parametrize("layout", ON_FOUR)
def test_each_element_is_written_once(saved, layout):
    path, values, _ = saved[layout]
    stored = 0
    for file in (*path.glob("*/model-*"), *path.glob("*/optimizer-*")):
        with safe_open(file, "pt") as opened:
            stored += sum(opened.get_tensor(key).numel() for key in opened.keys())  # noqa: SIM118
    assert stored == sum(value.numel() for key, value in values.items() if key != "head.weight")


def test_meta_model_is_filled_without_ever_being_whole(saved, ranks):
    def job():
        for layout in ("fsdp2", "fsdp2_tp", "hsdp"):
            path, values, later = saved[layout]
            state = build(layout, device="meta")
            with pytest.MonkeyPatch.context() as patch:
                for name in ("full_tensor", "redistribute"):
                    patch.delattr(DTensor, name)
                relight.restore(state, path, rng=True)
            assert_equal(whole(state), values, layout)
            assert_equal(whole(train(state, 2)), later, layout)

    ranks.run(4, job)


def test_compiled_model_keeps_plain_names(saved, ranks, tmp_path):
    path, values, _ = saved["ddp"]

    def job():
        net = Net()
        net.blocks["a"] = torch.compile(net.blocks["a"], backend="eager")
        model = torch.compile(fsdp2(net), backend="eager")
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}
        relight.restore(state, path)
        relight.save(state, tmp_path)

    ranks.run(2, job)
    state = build("plain")
    relight.restore(state, tmp_path)
    assert_equal(whole(state), values)


@pytest.mark.slow
def test_pending_gradients_come_back_on_each_rank(ranks, tmp_path):
    def job():
        for layout in ("ddp", "zero", "fsdp2", "fsdp2_tp", "fsdp1", "fsdp1_orig"):
            state = train(build(layout))
            if layout in ("ddp", "zero"):
                with state["model"].no_sync():
                    backward(state)
            else:
                backward(state)
            relight.save(state, tmp_path / layout, gradients=True)
            expected = whole(train(state))
            state = build(layout, seed=7)
            assert relight.restore(state, tmp_path / layout, rng=True).exact
            assert_equal(whole(train(state)), expected, layout)

    ranks.run(4, job)


def test_every_option_works_on_ranks(ranks, tmp_path):
    options = {
        "streamed": {"background": False},
        "overlap": {"overlap": True},
        "incremental": {"incremental": True},
        "compress": {"compress": True},
        "mirror": {"mirror": tmp_path / "copy"},
    }

    def job():
        for name, chosen in options.items():
            for layout in ("fsdp2", "zero") if name != "mirror" else ("fsdp1",):
                state, folder = build(layout), tmp_path / name / layout
                with relight.Checkpointer(folder, state, every=1, keep=2, **chosen) as checkpointer:
                    for step in (1, 2, 3):
                        train(state)
                        assert checkpointer.maybe_save(step)
                    expected = whole(train(state))
                    checkpointer.record(3, {"loss": dist.get_rank() + 0.5})
                    assert checkpointer.best("loss").metrics == {"loss": 0.5}
                assert [checkpoint.step for checkpoint in relight.list_checkpoints(folder)] == [2, 3]
                state = build(layout, seed=7)
                with relight.Checkpointer(tmp_path / "empty" if name == "mirror" else folder, state, **chosen) as again:
                    assert again.resume().step == 3
                assert_equal(whole(train(state)), expected, f"{name}, {layout}")

    ranks.run(2, job)


def test_resharding_through_an_object_store(ranks, bucket):
    def save():
        state = train(build("fsdp2"), 2)
        with relight.Checkpointer(bucket, state, keep=1) as checkpointer:
            checkpointer.save(1)
            checkpointer.save(2)
        return whole(state)

    def resume():
        state = build("tp", seed=7)
        with relight.Checkpointer(bucket, state) as checkpointer:
            assert checkpointer.resume().step == 2
        return whole(state)

    expected = ranks.run(3, save)[0]
    with pytest.warns(relight.CheckpointWarning, match="restored on 2"):
        assert_equal(ranks.run(2, resume)[1], expected)
    assert [checkpoint.step for checkpoint in relight.list_checkpoints(bucket)] == [2]
