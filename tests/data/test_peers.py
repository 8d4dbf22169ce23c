"""Accelerate's and torchdata's loaders and Hugging Face's streaming datasets, with ours and as components."""

import json

import pytest
import torch
from support.loading import Augmented, Stream, assert_resumes_anywhere, draws, indices, seed_all
from torch.utils.data import DataLoader

import relight

accelerate = pytest.importorskip("accelerate")
json_builder = pytest.importorskip("datasets.packaged_modules.json.json")


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_prepare_leaves_our_loaders_as_they_are(accelerator):
    for loader in (relight.DataLoader(Augmented(4)), relight.resumable(DataLoader(Augmented(4)))):
        assert accelerator.prepare(loader) is loader


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(Augmented(9), 2, shuffle=True),
        lambda: DataLoader(Augmented(9), 3, shuffle=True, num_workers=2, generator=torch.Generator()),
        lambda: DataLoader(Augmented(9), 3, shuffle=True, num_workers=2, persistent_workers=True),
        lambda: DataLoader(Stream(9), 2),
    ],
)
def test_prepared_loader_keeps_its_stream_and_resumes(accelerator, build):
    steps = assert_resumes_anywhere(lambda: relight.resumable(accelerator.prepare(build())), epochs=2)
    seed_all(1)
    prepared = accelerator.prepare(build())
    for epoch in range(2):
        assert [step[2:] for step in steps if step[0] == epoch] == [(batch.tolist(), draws()) for batch in prepared]
        draws()


def test_prepared_loader_resumes_on_two_ranks(ranks):
    def run():
        accelerator = accelerate.Accelerator(cpu=True)
        steps = assert_resumes_anywhere(
            lambda: relight.resumable(accelerator.prepare(DataLoader(Augmented(12), 2, shuffle=True))), epochs=2
        )
        return indices(step[2] for step in steps if step[0] == 1)

    first, second = ranks.run(2, run)
    assert sorted(first + second) == list(range(12))


@pytest.fixture
def streaming(tmp_path):
    files = [tmp_path / f"{shard}.jsonl" for shard in range(2)]
    for file, values in zip(files, (range(7), range(7, 11)), strict=True):
        file.write_text("".join(json.dumps({"x": value}) + "\n" for value in values))
    # The builder itself: `load_dataset` would report the use to the hub.
    builder = json_builder.Json(data_files=list(map(str, files)), cache_dir=str(tmp_path))
    return lambda: builder.as_streaming_dataset("train")


def column(examples):
    return torch.tensor([[example["x"]] for example in examples])


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.slow
def test_streaming_dataset_resumes_and_later_epochs_are_whole(streaming, wrap, shuffle, options, caplog):
    def build():
        dataset = streaming().shuffle(seed=0, buffer_size=4) if shuffle else streaming()
        loader = (DataLoader if wrap else relight.DataLoader)(dataset, 3, collate_fn=column, **options)
        return relight.resumable(loader)

    steps = assert_resumes_anywhere(build, epochs=2)
    for epoch in range(2):
        assert sorted(indices(step[2] for step in steps if step[0] == epoch)) == list(range(11))
    assert ("Replaying" in caplog.text) == shuffle


def test_streaming_dataset_is_a_component(streaming, tmp_path):
    dataset, resumed, again = streaming(), streaming(), streaming()
    dataset.set_epoch(1)
    examples = iter(dataset)
    for _ in range(3):
        next(examples)
    relight.save({"data": dataset}, tmp_path / "saved")
    assert relight.restore({"data": resumed}, tmp_path / "saved", rng=True).exact
    relight.save({"data": resumed}, tmp_path / "saved")
    relight.restore({"data": again}, tmp_path / "saved")
    assert list(resumed) == list(again) == list(examples)


def test_lost_shuffle_buffer_is_reported(streaming, tmp_path):
    state = {"data": streaming().shuffle(seed=0, buffer_size=4)}
    next(iter(state["data"]))
    relight.save(state, tmp_path / "saved")
    restored = relight.restore(state, tmp_path / "saved", rng=True)
    assert not restored.exact
    assert "shuffle buffer" in " ".join(restored.notes)
