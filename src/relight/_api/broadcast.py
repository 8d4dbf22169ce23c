"""A checkpoint that only rank 0 can open, served to the others a slab at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import torch

from relight._base import tree_codec
from relight._base.boxes import Box, slabs
from relight._base.errors import CheckpointError
from relight._base.tree import Node, PerRank, map_tree
from relight._ranks.byte_pipe import BytePipe
from relight._ranks.world import Meeting
from relight._source.source import SLAB, Damage, Source
from relight._source.stored_tensors import Piece, Request, StoredTensor
from relight._state import values
from relight._state.adapter_interface import AdapterTable
from relight._state.capture import DECODERS, Captured, TensorEncoder
from relight._state.component_graph import ComponentGraph
from relight._torch import dtypes

# The attributes of a `Source` that are copied to every rank.
_FACTS = (
    "format",
    "path",
    "components",
    "aliases",
    "step",
    "epoch",
    "metrics",
    "config",
    "history",
    "partial",
    "world_size",
    "lost_ranks",
    "notes",
    "can_resume_exactly",
    "records_classes",
    "strips_wrapper_names",
    "has_own_keys",
)


def broadcast_source(open_source: Callable[[], Source], meeting: Meeting) -> Source:
    """Collective. From here on every rank has to `finish` the source before it goes to another round of `meeting`."""
    opened: list[Source] = []
    meeting.ask_first(lambda: opened.append(open_source()))
    return _Broadcast(opened[0] if opened else None, meeting)


class _Remote(StoredTensor):
    """A tensor in rank 0's checkpoint, which the other ranks know only by a number."""

    def __init__(self, number: int, dtype: str, shape: list[int], device: str) -> None:
        self.number = number
        self.dtype = dtypes.BY_NAME[dtype]
        self.shape = tuple(shape)
        self.device = device

    def boxes(self) -> Sequence[Box]:
        return [Box.whole(self.shape)]

    def pieces(self, box: Box) -> Sequence[Piece]:
        raise AssertionError("only rank 0 knows where a tensor is")


class _Broadcast(Source):
    """The checkpoint as each rank sees it, rank 0 included.

    In each round of the meeting, every rank asks one question or none, and rank 0 sends each its answer through a
    pipe. `finish` goes on with rounds until no rank has a question left.
    """

    def __init__(self, source: Source | None, meeting: Meeting) -> None:
        super().__init__()
        self._server = _Server(source) if source else None
        self._meeting = meeting
        self._pipe = BytePipe(meeting)
        self._tensors: dict[int, _Remote] = {}
        self._answers: dict[Any, Any] = {}
        self._broken = False
        self.path = "the checkpoint"  # until the facts have come
        vars(self).update(self._ask("facts"))
        self.finish()

    def tree(self, component: str, rank: int | None = None) -> Any:
        return self._ask("tree", component, rank)

    def generators(self, rank: int) -> dict[str, Any] | None:
        states: dict[str, Any] | None = self._ask("generators", rank)
        return states

    def gradients(self, rank: int | None) -> dict[str, Any] | None:
        gradients: dict[str, Any] | None = self._ask("gradients", rank)
        return gradients

    def damage(self) -> Iterator[Damage]:
        raise AssertionError("a broadcast serves only a restore")

    def were_held(self, parts: Sequence[tuple[StoredTensor, Box]], rank: int) -> bool:
        if self.world_size is None:  # The format knows nothing of ranks.
            return True
        numbered = [[stored.number, *box] for stored, box in parts if isinstance(stored, _Remote)]
        return bool(self._round(["held", numbered, rank]))

    def fill(self, requests: Sequence[Request]) -> None:
        batch: list[Request] = []
        size = 0
        for stored, box, target in requests:
            for slab in slabs(box, SLAB // 2 // stored.dtype.itemsize):
                batch.append(Request(stored, slab, target[slab.slices(box)]))
                size += slab.numel * stored.dtype.itemsize
                if size >= SLAB // 2:
                    self._fetch(batch)
                    batch = []
                    size = 0
        if batch:
            self._fetch(batch)

    def finish(self) -> None:
        while not self._broken and self._round(None) is not _ALL_DONE:
            pass

    def _fetch(self, batch: list[Request]) -> None:
        wanted = [(stored.number, box, stored.dtype) for stored, box, _ in batch if isinstance(stored, _Remote)]
        data = self._round(["read", [[number, *box] for number, box, _ in wanted]])
        with torch.no_grad():
            for request, view in zip(batch, _views(data, [(box, dtype) for _, box, dtype in wanted]), strict=True):
                request.target.copy_(view)

    def _ask(self, *question: Any) -> Any:
        """The tree that a method of rank 0's source returns. `question` is its name, and then its arguments."""

        def tensor(name: str, *facts: Any) -> _Remote:
            number = int(name)
            if number not in self._tensors:
                self._tensors[number] = _Remote(number, *facts)
            return self._tensors[number]

        def real(value: Any) -> Any:
            if isinstance(value, Node) and value.kind in ("ndarray", "npscalar") and isinstance(value.state, bytes):
                return values.build(value, None, self.path).copy()
            if isinstance(value, Node) and value.kind == "per_rank":
                return PerRank(value.state)
            return value

        if question not in self._answers:
            text = self._round(list(question)).numpy().tobytes()
            self._answers[question] = map_tree(
                real, tree_codec.decode(msgspec.json.decode(text), DECODERS | {"tensor": tensor})
            )
        return self._answers[question]

    def _round(self, question: Any) -> Any:
        """Returns this rank's answer. An error on rank 0 is raised on every rank."""
        questions: list[Any] = []
        try:
            if not self._meeting.decide(question, lambda all_: self._gather(all_, questions), (CheckpointError,)):
                return _ALL_DONE
            if self._server is None:
                return self._pipe.receive() if question else None
            return self._serve(self._server, questions)
        except BaseException:
            self._broken = True
            raise

    def _gather(self, asked: list[Any], questions: list[Any]) -> bool:
        """On rank 0, puts what was `asked` into `questions`, and returns whether there is anything to answer."""
        assert self._server
        questions += asked
        if not any(asked):
            self._server.source.finish()
        return any(asked)

    def _serve(self, server: "_Server", questions: list[Any]) -> Any:
        """On rank 0, sends the other ranks their answers, and returns its own."""
        askers: dict[str, list[int]] = {}
        for rank, question in enumerate(questions):
            if question:
                askers.setdefault(json.dumps(question), []).append(rank)
        own = None
        waiting = {rank for rank, question in enumerate(questions) if question and rank}
        try:
            for ranks in askers.values():  # replicas ask for the same thing, which is read once
                answer = server.answer(*questions[ranks[0]])
                if ranks[0] == 0:
                    own = answer
                for rank in filter(None, ranks):
                    waiting.remove(rank)
                    self._pipe.send(answer, rank)
        except Exception as error:
            self._meeting.fail(error, (CheckpointError,))
            for rank in waiting:
                self._pipe.send(None, rank)
            raise
        return own


_ALL_DONE = object()


class _Server(TensorEncoder):
    """Answers on rank 0. Tensors go by number, and NumPy arrays with their bytes."""

    def __init__(self, source: Source) -> None:
        super().__init__(Captured(ComponentGraph({})), AdapterTable())
        self.source = source
        self._numbers: dict[StoredTensor, int] = {}
        self._stored: list[StoredTensor] = []

    def answer(self, kind: str, *arguments: Any) -> torch.Tensor:
        if kind == "held":
            were_held = self.source.were_held(self._parts(arguments[0]), arguments[1])
            return torch.tensor([were_held], dtype=torch.uint8, device="cpu")
        if kind == "read":
            wanted = self._parts(arguments[0])
            places = [(box, stored.dtype) for stored, box in wanted]
            data = torch.empty(sum(_padded(*place) for place in places), dtype=torch.uint8, device="cpu")
            self.source.fill([Request(*pair, view) for pair, view in zip(wanted, _views(data, places), strict=True)])
            return data
        if kind == "facts":
            value = {name: getattr(self.source, name) for name in _FACTS} | {"metrics": dict(self.source.metrics)}
        else:
            value = getattr(self.source, kind)(*arguments)
        return torch.frombuffer(bytearray(msgspec.json.encode(self.encode(value, kind))), dtype=torch.uint8)

    def _parts(self, numbered: list[Any]) -> list[tuple[StoredTensor, Box]]:
        return [(self._stored[number], Box(tuple(offset), tuple(size))) for number, offset, size in numbered]

    def other(self, value: Any, path: str) -> Any:
        if isinstance(value, StoredTensor):
            if value not in self._numbers:
                self._numbers[value] = len(self._stored)
                self._stored.append(value)
            return ["tensor", str(self._numbers[value]), dtypes.NAMES[value.dtype], value.shape, value.device]
        if isinstance(value, PerRank):
            return self.encode(Node("per_rank", "", value.first), path)
        if (node := values.lower(value, path)) and isinstance(node.state, torch.Tensor):
            node.state = node.state.numpy().tobytes()
            return self.encode(node, path)
        return super().other(value, path)


def _padded(box: Box, dtype: torch.dtype) -> int:
    """The bytes that a box takes in a message, rounded up so that the next is aligned for any dtype."""
    return -(-box.numel * dtype.itemsize // 16) * 16


def _views(data: torch.Tensor, places: list[tuple[Box, torch.dtype]]) -> Iterator[torch.Tensor]:
    start = 0
    for box, dtype in places:
        yield data[start : start + box.numel * dtype.itemsize].view(dtype).view(box.size)
        start += _padded(box, dtype)
