"""Writes one rank's data files from a few threads, hashing each block in the same pass."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from relight._base.checksums import BLOCK_SIZE, digest
from relight._base.parallel import run_each
from relight._native import compression
from relight._native.file_packer import PackedFile
from relight._native.schema import File, Frame
from relight._storage import FileWriter, Folder

_IN_FLIGHT = 96 << 20


class Payload(Protocol):
    """Where the files' bytes come from."""

    @property
    def window(self) -> int:
        """How many bytes to ask for at once."""

    @property
    def threads(self) -> int | None: ...

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        """Good until that thread's next call."""

    def finish(self) -> None: ...


class Earlier(NamedTuple):
    """A file of an earlier checkpoint, which a new one with the same content can be linked to."""

    folder: Folder
    file: File


class Written(NamedTuple):
    files: list[File]
    size: int  # the bytes that were really written


def write_files(
    folder: Folder, packed: Mapping[str, PackedFile], payload: Payload, compress: bool, earlier: Sequence[Earlier] = ()
) -> Written:
    """Returns when their contents are durable. `packed` is keyed by file name."""
    outputs = [_Output(folder, name, file, compress) for name, file in packed.items()]
    linkable = {(old.file.size, old.file.digests): old for old in earlier if (old.file.frames is not None) == compress}
    sizes = {size for size, _ in linkable}
    linked: dict[str, File] = {}
    candidates = [output for output in outputs if output.file.size in sizes]
    _each_block(candidates, payload, folder, _Output.hash)

    def link(output: _Output, _: int) -> None:
        old = linkable.get((output.file.size, b"".join(output.digests)))
        if old and folder.link(output.name, old.folder, old.file.name):
            linked[output.name] = msgspec.structs.replace(old.file, name=output.name, chunks=output.file.chunks)

    run_each(link, candidates, folder.threads)
    rest = [output for output in outputs if output.name not in linked]
    with contextlib.ExitStack() as stack:
        for output in rest:
            stack.callback(output.close)
        _each_block(rest, payload, folder, _Output.write)
    payload.finish()
    files = [linked.get(output.name) or output.describe() for output in outputs]
    return Written(files, sum(file.stored_size for file in files if file.name not in linked))


class _Output:
    """A file that is opened by the first thread to reach it, and finished by the last."""

    def __init__(self, folder: Folder, name: str, file: PackedFile, compress: bool) -> None:
        self.folder, self.name, self.file = folder, name, file
        blocks = -(-file.size // BLOCK_SIZE)
        self.digests = [b""] * blocks
        self._frames: dict[int, Frame] | None = {} if compress else None
        self._writer: FileWriter | None = None
        self._lock = threading.Lock()
        self._end, self._left = 0, file.size

    def hash(self, start: int, data: memoryview) -> None:
        for at in range(0, len(data), BLOCK_SIZE):
            self.digests[(start + at) // BLOCK_SIZE] = digest(data[at : at + BLOCK_SIZE])

    def write(self, start: int, data: memoryview) -> None:
        self.hash(start, data)
        with self._lock:
            writer = self._writer = self._writer or self.folder.writer(self.name, self.file.size)
        if self._frames is None:
            writer.write(start, data)
        else:
            for at in range(0, len(data), BLOCK_SIZE):
                planes, packed = compression.compress(data[at : at + BLOCK_SIZE], self.file.planes_at(start + at))
                with self._lock:
                    position, self._end = self._end, self._end + len(packed)
                self._frames[start + at] = Frame(position, len(packed), planes, digest(packed))
                writer.write(position, memoryview(packed))
        with self._lock:
            self._left -= len(data)
            is_last = not self._left
        if is_last:
            writer.finish()
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def describe(self) -> File:
        frames = None if self._frames is None else [frame for _, frame in sorted(self._frames.items())]
        return File(self.name, self.file.size, b"".join(self.digests), self.file.chunks, frames)


def _each_block(
    outputs: list[_Output], payload: Payload, folder: Folder, use: Callable[[_Output, int, memoryview], None]
) -> None:
    window = payload.window

    def run(task: tuple[_Output, int], thread: int) -> None:
        output, start = task
        use(output, start, payload.read(output.file, start, min(start + window, output.file.size), thread))

    tasks = [(output, start) for output in outputs for start in range(0, output.file.size, window)]
    run_each(run, tasks, payload.threads or max(1, min(folder.threads, _IN_FLIGHT // window)))
