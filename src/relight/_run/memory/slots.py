"""The slots of one rank. A slot is an arena whose buffers are the data files of a snapshot, so nothing is written."""

import contextlib
import dataclasses
import errno
import functools
import itertools
import os
import secrets
import threading
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from relight._base.memory import address_of
from relight._native.arena_keeper import fits_in_memory
from relight._native.snapshot import Arena
from relight._run.memory import leftovers, salvage
from relight._run.memory.mapped_file import FileInUseError, MappedFile
from relight._run.memory.private_folder import PrivateFolder
from relight._storage import FileWriter, Folder
from relight._storage.system_calls import translated

_LARGE = 1 << 18  # bytes


@dataclasses.dataclass(eq=False)
class Slot:
    """The files for one snapshot, which are kept for the next."""

    files: list[MappedFile] = dataclasses.field(default_factory=list)
    arena: Arena | None = None


class Slots:
    """Owns this rank's slots in a run's folder in memory. The training thread calls it.

    A file lies in that folder as `spare-…` until its snapshot is committed, and again once the snapshot is retired.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._slots: list[Slot] = []

    def __len__(self) -> int:
        return len(self._slots)

    def take(self, sizes: Sequence[int], on: Collection[torch.device], busy: Collection[Slot | None]) -> Slot:
        """A slot that isn't `busy`, with a file of each size. It raises `OSError` if there is no room for one."""
        slot = next((slot for slot in self._slots if slot not in busy), None)
        if slot is None:
            slot = Slot()
            self._slots.append(slot)
        try:
            self._fit(slot, sizes, on)
        except BaseException:
            self._delete(slot)
            raise
        return slot

    def withdraw(self, slot: Slot) -> None:
        """Takes the files out of their snapshot's folder, whose root must be gone."""
        _set_aside(slot.files, self._path)

    def delete_all_but(self, kept: Collection[Slot | None]) -> None:
        for slot in [slot for slot in self._slots if slot not in kept]:
            self._delete(slot)

    def close(self) -> None:
        """Unmaps every file, and leaves them where they are."""
        slots, self._slots = self._slots, []
        for slot in slots:
            slot.arena = None
            for file in slot.files:
                file.close()

    def _fit(self, slot: Slot, sizes: Sequence[int], on: Collection[torch.device]) -> None:
        """Keeps each file that can serve again, so that a small one whose size varies costs the others nothing."""
        usable = [file for file in slot.files if file.can_be_rewritten()]
        if slot.arena and usable == slot.files and [file.size for file in usable] == list(sizes):
            return
        slot.arena = None
        chosen = [_pop_sized(usable, size) for size in sizes]
        for file in slot.files:
            if file not in chosen:
                file.delete()
        slot.files = [file for file in chosen if file]

        in_order = []
        for size, kept in zip(sizes, chosen, strict=True):
            file = kept or _create(self._path, size, on)
            in_order.append(file)
            if kept is None:
                slot.files.append(file)
        slot.files = in_order
        slot.arena = Arena([file.memory for file in in_order], on=())

    def _delete(self, slot: Slot) -> None:
        self._slots.remove(slot)
        slot.arena = None
        for file in slot.files:
            file.delete()
        slot.files = []


class CopyFiles:
    """Owns the files in which this rank keeps other nodes' parts. They are reused as a slot's are."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._spares: list[MappedFile] = []
        self._in_use: dict[str, list[MappedFile]] = {}  # by the name of their snapshot's folder

    def writer(self, folder: Folder, name: str, size: int) -> FileWriter:
        file = _pop_sized(self._spares, size)
        if file and not file.can_be_rewritten():
            file.delete()
            file = None
        if file is None:
            with translated("make room for", folder.path_of(name)):
                file = _create(self._path, size, on=())
        self._in_use.setdefault(folder.name, []).append(file)
        return _FillingWriter(file, folder.path_of(name))

    def withdraw(self, folder: Folder) -> None:
        files = self._in_use.pop(folder.name, [])
        _set_aside(files, self._path)
        self._spares += files

    def delete_spares(self) -> None:
        while self._spares:
            self._spares.pop().delete()

    def close(self) -> None:
        for file in itertools.chain(self._spares, *self._in_use.values()):
            file.close()


def _create(path: str, size: int, on: Collection[torch.device]) -> MappedFile:
    """A spare file in the run's folder at `path`. If there is no room for a new one, dead runs have to make way."""
    claimed = _spare_path(path)
    with contextlib.suppress(FileInUseError):
        if salvage.claim(path, size, claimed):
            return MappedFile(claimed, size, on, exists=True)
    if size >= _LARGE:  # The state is laid out anew, so the old files would only add to the memory that it takes.
        salvage.discard(path)
    while True:
        try:
            # A tmpfs may promise more than the host or the container has, and the system then kills a process.
            if not fits_in_memory(size):
                raise OSError(errno.ENOMEM, "The job has too little free memory")
            return MappedFile(_spare_path(path), size, on)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT)
            if not (is_full and (salvage.discard(path) or leftovers.free_one(path))):
                raise


def _set_aside(files: Sequence[MappedFile], path: str) -> None:
    for file in files:
        with contextlib.suppress(OSError):  # Someone has removed it, which `can_be_rewritten` will find.
            file.rename(_spare_path(path))


def _spare_path(path: str) -> str:
    return os.path.join(path, f"spare-{secrets.token_hex(8)}")


def _pop_sized(files: list[MappedFile], size: int) -> MappedFile | None:
    found = next((file for file in files if file.size == size), None)
    if found:
        files.remove(found)
    return found


class SlotFolder(PrivateFolder):
    """The folder of a snapshot that is being committed. A file whose bytes are in `slot` is moved in, not written."""

    slot: Slot | None = None

    def writer(self, name: str, size: int) -> FileWriter:
        files = self.slot.files if self.slot else []
        in_slot = {file.address: file for file in files if file.size == size}
        if not in_slot:
            return super().writer(name, size)
        return _MovingWriter(self._at(name), in_slot, functools.partial(super().writer, name, size))


class _MovingWriter(FileWriter):
    """Knows a slot's file by the address of the parts that it is given. Any other bytes are written as usual."""

    def __init__(self, path: str, by_address: dict[int, MappedFile], open_plainly: Callable[[], FileWriter]) -> None:
        self._path = path
        self._by_address = by_address
        self._open_plainly = open_plainly
        self._mutex = threading.Lock()
        self._found: MappedFile | None = None
        self._plain: FileWriter | None = None

    def write(self, offset: int, data: memoryview) -> None:
        if not data.readonly and (found := self._by_address.get(address_of(data) - offset)):
            self._found = found
            return
        with self._mutex:
            self._plain = self._plain or self._open_plainly()
        self._plain.write(offset, data)

    def finish(self) -> None:
        if self._plain:
            self._plain.finish()
        elif self._found:
            with translated("write", self._path):
                self._found.rename(self._path)

    def close(self) -> None:
        if self._plain:
            self._plain.close()


class _FillingWriter(FileWriter):
    """Fills a spare file, and then moves it to `path`."""

    def __init__(self, file: MappedFile, path: str) -> None:
        self._file = file
        self._path = path

    def write(self, offset: int, data: memoryview) -> None:
        # Unlike an assignment to a slice, this lets training's thread run meanwhile.
        np.copyto(np.asarray(self._file.memory[offset : offset + len(data)]), np.asarray(data))

    def finish(self) -> None:
        with translated("write", self._path):
            self._file.rename(self._path)

    def close(self) -> None:
        pass
