"""Works out from the layout which tensors a set of ranks holds between them. These are pure functions."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from relight._native.schema import Chunk, Layout, Share
from relight._source.metadata import GENERATORS


class Gaps(NamedTuple):
    """The tensors that some ranks don't hold in full. The global generators, which a restore can renew, are left out.

    Attributes:
        shared: Those that no restore can do without.
        absent: Those among `shared` of which the ranks hold nothing at all.
        per_rank: Those of which the ranks have their own values, while other ranks had others.
    """

    shared: list[str]
    absent: list[str]
    per_rank: list[str]


def find_gaps(layout: Layout, present: Collection[int]) -> Gaps:
    families = [[_families_of(share, present) for share in split] for split in layout.splits]
    verdicts: dict[tuple[int, bool], tuple[bool, bool, bool]] = {}
    gaps = Gaps([], [], [])
    for name, (split, _) in layout.tensors.items():
        if name.startswith(f"{GENERATORS}/"):
            continue
        key = (split, name in layout.differing)
        if key not in verdicts:
            verdicts[key] = _judge(layout.splits[split], families[split], differs=name in layout.differing)
        for names, applies in zip(gaps, verdicts[key], strict=True):
            if applies:
                names.append(name)
    return gaps


def holds_all(layout: Layout, chunks: Iterable[Chunk], writer: int, ranks: Collection[int]) -> bool:
    """Whether `ranks` hold the same values as those that `writer` has put into these chunks."""
    return all(_holds_chunk(layout, chunk, writer, ranks) for chunk in chunks)


def _holds_chunk(layout: Layout, chunk: Chunk, writer: int, ranks: Collection[int]) -> bool:
    split, _ = layout.tensors[chunk.tensor]
    for share in layout.splits[split]:
        if share.box == chunk.box:
            families = _families_of(share, ranks)
            if chunk.tensor in layout.differing:
                return not families.isdisjoint(_families_of(share, [writer]))
            return bool(families)
    return False


def _families_of(share: Share, ranks: Collection[int]) -> set[int]:
    """The families in which some of `ranks` held a box."""
    return {family for rank, family in zip(share.ranks, share.families, strict=True) if rank in ranks}


def _judge(split: list[Share], held: list[set[int]], differs: bool) -> tuple[bool, bool, bool]:
    """Which of the fields of `Gaps` a tensor belongs in. `held` has the families at hand for each share."""
    at_hand = set().union(*held)
    if not at_hand:
        return True, True, False
    shares = [(share, families) for share, families in zip(split, held, strict=True) if _has_values(share)]
    if not differs:
        return not all(families for _, families in shares), False, False
    lacking = {family for share, families in shares for family in share.families if family not in families}
    is_cut_short = not lacking.isdisjoint(at_hand)
    return is_cut_short, False, bool(lacking) and not is_cut_short


def _has_values(share: Share) -> bool:
    return share.box is None or share.box.numel > 0
