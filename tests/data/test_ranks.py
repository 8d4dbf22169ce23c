import pytest
import torch
from support.loading import Augmented, indices
from torch.distributed.device_mesh import init_device_mesh

import relight


def joined(by_rank):
    """The global batches, from each rank's."""
    return [torch.cat([mine[step] for mine in by_rank if step < len(mine)]) for step in range(len(by_rank[0]))]


def whole_epochs():
    def epoch(length, **options):
        loader = relight.DataLoader(Augmented(length), **options)
        batches, states = [], []
        for batch in loader:
            batches.append(batch)
            states.append(loader.state_dict())
        assert "batch_sampler" in options or len(batches) == len(loader)
        return batches, states, loader.state_dict()

    with pytest.raises(ValueError, match="multiple of the 3 ranks"):
        relight.DataLoader(Augmented(9), global_batch_size=4)
    return {
        "padded": epoch(13, batch_size=2, shuffle=True, num_workers=1),
        "unpadded": epoch(13, global_batch_size=6, shuffle=True, pad=False),
        "dropped": epoch(17, batch_size=2, drop_last=True),
        "tiny": epoch(1, batch_size=2),
        "sampler": epoch(9, batch_size=1, sampler=[8, 7, 6, 5]),
        "batch_sampler": epoch(9, batch_sampler=[[0, 1, 2], [3], [4, 5, 6, 7]], pad=False),
    }


def test_ranks_split_each_global_batch_and_agree_on_the_state(ranks):
    results = ranks.run(3, whole_epochs)
    batches = {name: [result[name][0] for result in results] for name in results[0]}
    alone = torch.cat(list(relight.DataLoader(Augmented(13), 6, shuffle=True)))
    assert torch.equal(torch.cat(joined(batches["unpadded"])), alone)
    padded = torch.cat(joined(batches["padded"]))
    assert torch.equal(padded[:13], alone)
    assert torch.equal(padded[13:, 0], alone[:2, 0])
    assert indices(joined(batches["dropped"])) == list(range(12))
    assert indices(joined(batches["tiny"])) == [0, 0, 0]
    assert indices(joined(batches["sampler"])) == [8, 7, 6, 5, 8, 7]
    assert [indices(mine) for mine in batches["batch_sampler"]] == [[0, 3, 4, 5], [1, 6], [2, 7]]
    for name, (_, states, last) in results[0].items():
        for other in results[1:]:
            assert all(state in states for state in other[name][1])
            assert other[name][2] == last


@pytest.mark.parametrize(
    ("after", "size"), [(1, {"batch_size": 4}), (3, {"batch_size": 4}), (3, {"global_batch_size": 6})]
)
def test_another_world_size_repeats_and_drops_no_sample(ranks, tmp_path, after, size):
    def build():
        return relight.DataLoader(Augmented(47), shuffle=True, pad=False, **size)

    def start():
        loader = build()
        seen = [batch for _, batch in zip(range(2), loader, strict=False)]
        relight.save({"loader": loader}, tmp_path / "saved")
        return seen

    def finish():
        loader = build()
        notes = relight.restore({"loader": loader}, tmp_path / "saved").notes
        return list(loader), notes

    first = ranks.run(2, start)
    rest, notes = zip(*ranks.run(after, finish), strict=True)
    alone = torch.cat(list(relight.DataLoader(Augmented(47), shuffle=True)))
    assert torch.equal(torch.cat(joined(first) + joined(rest)), alone)
    assert any("global batch size was 8" in note for note in notes[0]) == ("batch_size" in size)


def test_ranks_outside_the_data_parallel_dimension_get_the_same_batches(ranks):
    def read():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        with pytest.raises(ValueError, match="2 dimensions"):
            relight.DataLoader(Augmented(8), group=mesh)
        by_mesh, by_group = (relight.DataLoader(Augmented(8), 2, group=g) for g in (mesh["dp"], mesh.get_group("dp")))
        assert torch.equal(torch.cat(list(by_mesh)), torch.cat(list(by_group)))
        return indices(by_mesh)

    assert ranks.run(4, read) == [[0, 1, 4, 5]] * 2 + [[2, 3, 6, 7]] * 2


def test_resumable_refuses_another_world_size(ranks):
    def build():
        return relight.resumable(torch.utils.data.DataLoader(Augmented(8)))

    state = ranks.run(2, lambda: build().state_dict())[0]
    with pytest.raises(relight.StateMismatchError, match="ranks was 2 and is now 1"):
        build().load_state_dict(state)
