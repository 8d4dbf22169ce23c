"""Writes one rank's data files from a few threads, hashing and checking each block in the same pass."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from relight._base.checksums import BLOCK_SIZE, digest
from relight._base.parallel import run_each
from relight._native import compression, schema
from relight._native.file_packer import PackedFile
from relight._native.health import HealthCheck
from relight._native.schema import File, Frame
from relight._storage import FileWriter, Folder
from relight._storage.retry import again_if_renewed

_IN_FLIGHT = 96 << 20  # bytes that all the threads together may hold


class Payload(Protocol):
    """Where the bytes of the data files come from: a snapshot, or the live tensors themselves."""

    @property
    def window(self) -> int:
        """How many bytes to ask for at once."""

    @property
    def threads(self) -> int | None:
        """How many threads should read at once, or None to leave that to the store."""

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        """Those bytes of `file`. They stay valid until the same `thread` calls again."""

    def finish(self) -> None:
        """Called once everything has been read. It raises if what was read can't be trusted."""


class EarlierFile(NamedTuple):
    """A file of an earlier checkpoint, which a new one with the same content can be linked to."""

    folder: Folder
    file: File


class Written(NamedTuple):
    """The data files of one rank, as its index describes them."""

    files: list[File]
    size: int  # the bytes that were really written, so not those of linked files
    non_finite: list[str]  # the parameters that hold NaN or infinity


def write_files(
    folder: Folder,
    packed: Mapping[str, PackedFile],
    payload: Payload,
    health: HealthCheck,
    compress: bool,
    earlier: Sequence[EarlierFile] = (),
) -> Written:
    """Writes the files in `packed`, which is keyed by their names, and returns when their contents are durable."""
    outputs = [_Output(folder, name, file, health, compress) for name, file in packed.items()]
    linkable = [old for old in earlier if (old.file.frames is not None) == compress]
    linked = _link_unchanged(outputs, payload, folder, linkable)

    unlinked = [output for output in outputs if output.name not in linked]
    again_if_renewed(lambda: _write_unfinished(unlinked, payload, folder))
    payload.finish()

    files = [linked.get(output.name) or output.describe() for output in outputs]
    size = sum(file.stored_size for file in files if file.name not in linked)
    return Written(files, size, sorted({name for output in outputs for name in output.non_finite}))


def _write_unfinished(outputs: list["_Output"], payload: Payload, folder: Folder) -> None:
    """Writes each output that isn't whole yet, from its start."""
    unfinished = [output for output in outputs if not output.is_finished]
    with contextlib.ExitStack() as stack:
        for output in unfinished:
            output.rewind()
            stack.callback(output.close)
        _each_block(unfinished, payload, folder, _Output.write)


def _link_unchanged(
    outputs: list["_Output"], payload: Payload, folder: Folder, earlier: Sequence[EarlierFile]
) -> dict[str, File]:
    """Links each output that has the content of an earlier file to that file. Returns their entries, by name."""
    by_content = {(old.file.size, old.file.digests): old for old in earlier}
    sizes = {old.file.size for old in earlier}
    candidates = [output for output in outputs if output.file.size in sizes]
    _each_block(candidates, payload, folder, _Output.hash)
    linked: dict[str, File] = {}

    def link(output: _Output, _: int) -> None:
        old = by_content.get((output.file.size, b"".join(output.digests)))
        if old and folder.link_if_sized(output.name, old.folder, old.file.name, old.file.stored_size):
            linked[output.name] = msgspec.structs.replace(old.file, name=output.name, chunks=output.file.chunks)

    run_each(link, candidates, folder.threads)
    return linked


class _Output:
    """One data file while it is written. The first thread to reach it opens it, and the last one finishes it.

    Any thread may call `hash` and `write`, each for blocks of its own.
    """

    def __init__(self, folder: Folder, name: str, file: PackedFile, health: HealthCheck, compress: bool) -> None:
        self.folder = folder
        self.name = name
        self.file = file
        self.digests = [b""] * schema.block_count(file.size)
        self.non_finite: set[str] = set()
        self._health = health
        self._frames: dict[int, Frame] | None = {} if compress else None
        self._writer: FileWriter | None = None
        self._lock = threading.Lock()
        self._compressed_size = 0
        self._unwritten = file.size
        self.is_finished = False

    def rewind(self) -> None:
        """Forgets an attempt that was given up. No thread may be writing."""
        self._compressed_size = 0
        self._unwritten = self.file.size

    def hash(self, start: int, data: memoryview) -> None:
        for at in range(0, len(data), BLOCK_SIZE):
            self.digests[(start + at) // BLOCK_SIZE] = digest(data[at : at + BLOCK_SIZE])
        self.non_finite.update(self._health.non_finite_in(self.file, start, data))

    def write(self, start: int, data: memoryview) -> None:
        self.hash(start, data)
        with self._lock:
            if self._writer is None:
                self._writer = self.folder.writer(self.name, self.file.size)
            writer = self._writer
        if self._frames is None:
            writer.write(start, data)
        else:
            for at in range(0, len(data), BLOCK_SIZE):
                planes, packed = compression.compress(data[at : at + BLOCK_SIZE], self.file.planes_at(start + at))
                with self._lock:
                    position = self._compressed_size
                    self._compressed_size += len(packed)
                self._frames[start + at] = Frame(position, len(packed), planes, digest(packed))
                writer.write(position, memoryview(packed))
        with self._lock:
            self._unwritten -= len(data)
            is_last = not self._unwritten
        if is_last:
            writer.finish()
            self.is_finished = True
            self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def describe(self) -> File:
        """The file's entry in the index."""
        frames = None
        if self._frames is not None:
            frames = [frame for _, frame in sorted(self._frames.items())]
        return File(self.name, self.file.size, b"".join(self.digests), self.file.chunks, frames)


def _each_block(
    outputs: list[_Output], payload: Payload, folder: Folder, use: Callable[[_Output, int, memoryview], None]
) -> None:
    """Calls `use` on each window of each file, from several threads."""
    window = payload.window

    def run(task: tuple[_Output, int], thread: int) -> None:
        output, start = task
        stop = min(start + window, output.file.size)
        use(output, start, payload.read(output.file, start, stop, thread))

    tasks = [(output, start) for output in outputs for start in range(0, output.file.size, window)]
    run_each(run, tasks, payload.threads or max(1, min(folder.threads, _IN_FLIGHT // window)))
