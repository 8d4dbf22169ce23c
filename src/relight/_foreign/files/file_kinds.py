"""Tells what a file is from its first bytes, and reads its metadata."""

import json
import re
from collections.abc import Mapping
from typing import Any

from relight._base.errors import CheckpointError, UnsupportedFormatError
from relight._foreign.files.archive import MAGIC, read_archive
from relight._foreign.files.buffered_reads import BufferedFile
from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.files.legacy import is_legacy, read_legacy
from relight._foreign.files.safetensors import is_safetensors, read_safetensors
from relight._foreign.limits import MAX_HEADER, damaged, parsing
from relight._foreign.pickles.plain_tree import plain
from relight._storage import Entry, Folder

HEAD_SIZE = 512  # bytes that are enough to tell what a file is

# The first bytes of files that people mistake for checkpoints, with what each is and what to do about it.
_MISTAKES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file that it points to. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--)": "an HTML page. Download the file from its direct link",
    rb"\s*<\?xml": "an XML document, perhaps a server's error message. Download the file again",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed file. Unpack it first",
    rb"(?s).{257}ustar": "a tar archive. Unpack it; or, if torch 0.1 wrote it, save it again with a newer torch",
    rb"GGUF": "a GGUF file, which relight doesn't read",
    rb"\x89HDF": "an HDF5 file, which relight doesn't read",
    rb"\x93NUMPY": "a NumPy array. Read it with numpy.load",
    rb"\x80[\x02-\x05]": "a pickle that torch.save didn't write. If you trust it, save it again with torch.save",
    rb'\s*\{\s*"': "a JSON document. Give the path of the weights, or of their folder",
}


def read_file(folder: Folder, name: str) -> FileMetadata:
    """Reads the metadata of a file that `torch.save` or safetensors wrote, whatever the file is named."""
    return _read_by_kind(folder, name)._replace(paths={folder.path_of(name)})


def _read_by_kind(folder: Folder, name: str) -> FileMetadata:
    with folder.reader(name) as reader:
        file = CheckedFile(folder, name, reader.size)
        head = reader.read(0, HEAD_SIZE)
        if is_safetensors(head):
            return read_safetensors(file, reader)
        if head.startswith(MAGIC):
            return read_archive(file, BufferedFile(reader), 0, file.size)
        if is_legacy(head):
            return read_legacy(file, reader)
        tail = reader.read(max(0, file.size - HEAD_SIZE), HEAD_SIZE)
        raise _unrecognised_error(file.path, head, tail)


def read_json(folder: Folder, name: str) -> Any:
    """Reads a JSON file, within the limits on size and nesting."""
    with parsing(folder.path_of(name)):
        data = folder.read(name, MAX_HEADER + 1)
        if len(data) > MAX_HEADER:
            raise ValueError(f"it has more than {MAX_HEADER} bytes, which is over the limit")
        # Unlike msgspec, json accepts the NaN and Infinity that configs hold.
        return plain(json.loads(data))


def listed_file(folder: Folder, entries: Mapping[str, Entry], name: str) -> Entry:
    """Looks up a file that an index names. Only the folder's own listing counts, so no name can lead outside it."""
    if name not in entries or entries[name].is_folder:
        raise damaged(folder.location, f"its index names {name[:200]!r}, which is not a file in that folder")
    return entries[name]


def wrong_kind_error(path: str, head: bytes) -> UnsupportedFormatError | None:
    """Returns an error with advice if `head` starts a kind of file that people mistake for a checkpoint."""
    for pattern, description in _MISTAKES.items():
        if re.match(pattern, head):
            return UnsupportedFormatError(f"{path} is {description}.")
    return None


def _unrecognised_error(path: str, head: bytes, tail: bytes) -> CheckpointError:
    """Tells a damaged checkpoint from a file that never was one, by the file's first and last bytes."""
    if not head:
        return damaged(path, "it is empty, as after an interrupted save or download")
    if _is_cut_short(path, head):
        return damaged(path, f"it is cut short, after {len(head)} bytes")
    if _has_overwritten_start(head, tail):
        return damaged(path, "its first bytes have been overwritten")
    return wrong_kind_error(path, head) or UnsupportedFormatError(
        f"{path} is not a checkpoint that relight reads: it starts with {head[:16]!r}, "
        "which neither torch.save nor safetensors writes. Check the path."
    )


def _is_cut_short(path: str, head: bytes) -> bool:
    """Says whether the file starts like a checkpoint, but ends too soon to be recognised as one."""
    starts_like_zip = MAGIC.startswith(head)
    starts_like_pickle = head.startswith(b"\x80")
    # The high bytes of its header's length are zeros. A file that ends before them may as well be a short text.
    is_text = re.fullmatch(rb"[\t\n\r -~]*", head) is not None and not path.endswith(".safetensors")
    starts_like_safetensors = not is_text and not head[3:8].strip(b"\0")
    is_tiny = len(head) < 24
    return starts_like_zip or (is_tiny and (starts_like_pickle or starts_like_safetensors))


def _has_overwritten_start(head: bytes, tail: bytes) -> bool:
    has_traces_of_zip = b"/data.pkl" in head or b"/.data/serialization_id" in tail
    has_traces_of_safetensors = b'"data_offsets"' in head
    is_zeroed = not head.strip(b"\0")
    return has_traces_of_zip or has_traces_of_safetensors or is_zeroed
