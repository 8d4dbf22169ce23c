"""Copies the files of a checkpoint to another folder, checking each block on the way so that damage doesn't spread."""

from collections.abc import Callable

from relight._base.checksums import BLOCK_SIZE
from relight._base.memory import allocate
from relight._base.parallel import run_each
from relight._native import checked_reads, plain_files, schema
from relight._native.commits import Commit
from relight._native.schema import File
from relight._storage import FileWriter, Folder
from relight._storage.retry import again_if_renewed


class Copier:
    """Copies one checkpoint after another. With `links`, a file that the last copy had too is linked to that one.

    A copy keeps its files' names, and an earlier copy of the same checkpoint may have been cut short. Its files are
    written over atomically and never deleted first, since a superseded writer could do that to a finished copy.
    """

    def __init__(self, links: bool) -> None:
        self._links = links
        self._last_files: dict[tuple[bytes, ...], tuple[Folder, str]] = {}  # by the digests of their blocks

    def copy_files(self, commit: Commit, folder: Folder) -> None:
        """Makes everything but the root durable in `folder`."""
        folder.create()
        files = {}
        for writer in commit.root.indexes:
            for file in checked_reads.read_index(commit, writer).files:
                content = tuple(extent.digest for extent in checked_reads.extents(file))
                if not self._link(file, content, folder):
                    again_if_renewed(copy_file, commit, file, folder.overwriter, folder.threads)
                files[content] = (folder, file.name)

        indexes: list[int | None] = list(commit.root.indexes)
        if commit.root.layout:
            indexes.append(None)
        for index in indexes:
            data = checked_reads.index_bytes(commit, index)
            folder.overwrite(schema.index_name(commit.root.attempt, index), data)
        plain_files.copy(commit.folder, commit.root.attempt, folder)
        folder.sync()
        self._last_files = files

    def _link(self, file: File, content: tuple[bytes, ...], folder: Folder) -> bool:
        if not self._links or content not in self._last_files:
            return False
        return folder.link_if_sized(file.name, *self._last_files[content], size=file.stored_size)


def copy_file(commit: Commit, file: File, new_file: Callable[[str, int], FileWriter], threads: int) -> None:
    """Copies one data file to where `new_file` starts a file with its name and size."""
    extents = list(checked_reads.extents(file))
    buffers = [allocate(min(BLOCK_SIZE, file.size)) for _ in range(min(threads, len(extents)))]
    with checked_reads.open_data(commit, file) as reader, new_file(file.name, file.stored_size) as writer:

        def copy(extent: checked_reads.Extent, thread: int) -> None:
            writer.write(extent.position, checked_reads.read_extent(commit, file, reader, extent, buffers[thread]))

        run_each(copy, extents, len(buffers))
        writer.finish()
