"""What a restore tells the user about the checkpoint as a whole, and not about one value in it."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from relight._base.boxes import Box
from relight._base.tree import children
from relight._ranks.world import World
from relight._source.stored_tensors import Request, StoredTensor
from relight._state.findings import Findings
from relight._state.stored_state import ABSENT, StoredState

_CHILDREN_TO_TRY = 16  # How many entries of each stored component may be suggested for a rename.
_COUNTER_NAME = re.compile("step|iter|epoch")


def advise_on_missing_components(state: Mapping[str, Any], stored: StoredState, findings: Findings) -> None:
    """If a whole component is missing, lists what the checkpoint has and suggests a `rename=` that would take it."""
    if not any(path in state for path in findings.missing):
        return
    components = stored.source.components
    findings.advise(f"The checkpoint has: {', '.join(components)}.")
    taken = {stored.renames.component(name) for name in state}
    free = [name for name in components if name not in taken]
    not_found = [name for name in state if stored.find_component(name) is ABSENT]
    if free and not_found:
        example = {name: _likeliest_path(name, state[name], free, stored) for name in not_found}
        findings.advise(f"To take one of those, pass for example rename={example}.".replace("'", '"'))


def note_circumstances(stored: StoredState, requests: Sequence[Request], world: World, findings: Findings) -> None:
    """Notes what makes the restore inexact even if every value fits, such as another number of ranks."""
    for note in stored.source.notes:
        findings.inexact(note)
    if stored.rank is None and stored.source.world_size == world.size:
        findings.inexact(f"rank {world.rank} doesn't find the part that it saved")
    elif stored.rank is None:
        saved_by = stored.source.world_size
        findings.inexact(f"saved by {saved_by} ranks and restored on {world.size}, so sums and batches differ")
    elif world.size > 1 and not stored.source.were_held(_summed_parts(requests), world.rank):
        findings.inexact("the tensors were split among the ranks in another way, so sums differ")
    findings.note_first_ranks_buffers()


def _summed_parts(requests: Sequence[Request]) -> list[tuple[StoredTensor, Box]]:
    """Leaves out vectors of bytes, such as files. No sum depends on which rank reads those."""
    return [(tensor, box) for tensor, box, *_ in requests if tensor.dtype is not torch.uint8 or len(tensor.shape) != 1]


def left_over_components(state: Mapping[str, Any], stored: StoredState) -> list[str]:
    """The stored components from which the live state takes nothing."""
    used = [stored.renames.component(name) + "/" for name in state]
    used += [name + "/" for path in used for name in stored.source.aliases.get(path.partition("/")[0], ())]
    unused = [name for name in stored.source.components if not any(path.startswith(name + "/") for path in used)]
    return [name for name in unused if not _is_in_report(name, stored)]


def _is_in_report(name: str, stored: StoredState) -> bool:
    """Whether a component of another tool's file is the counter that `Restored.step` or `Restored.epoch` carries."""
    source = stored.source
    if source.can_resume_exactly or not _COUNTER_NAME.search(name):
        return False
    value = stored.find(name)
    return type(value) is int and value == (source.epoch if "epoch" in name else source.step)


def _likeliest_path(name: str, live: Any, free: list[str], stored: StoredState) -> str:
    """Of the free components and their entries, the one that has the most keys in common with a live component."""
    live_keys = set(live.state_dict()) if hasattr(live, "state_dict") else set()

    def common_keys(path: str) -> int:
        value = stored.find(path)
        value = getattr(value, "state", value)
        if not isinstance(value, dict):
            return -1  # Any dict is likelier than this.
        return len(live_keys & value.keys())

    def likeness(path: str) -> tuple[int, bool]:
        has_similar_name = name in path or path in name
        return common_keys(path), has_similar_name

    candidates = list(free)
    for component in free:
        for key, _ in itertools.islice(children(stored.find(component)), _CHILDREN_TO_TRY):
            if common_keys(f"{component}/{key}") > 0:
                candidates.append(f"{component}/{key}")
    return max(candidates, key=likeness)
