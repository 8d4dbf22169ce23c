"""Puts a source's side files beside an export, and names those that can't go there."""

import dataclasses
import re
from collections.abc import Collection

from relight._foreign.export.conversion import Conversion
from relight._foreign.export.published import CONFIG, config_with_dtype, is_compatible, is_the_config
from relight._foreign.export.publisher import FolderOutput, Output, descendant
from relight._foreign.export.segments import Segment
from relight._foreign.side_files import WEIGHTS
from relight._source.side_files import MAX_SIZE, folders_of
from relight._storage import PENDING, Folder
from relight._torch import dtypes

# A file with one of these names would be read as a part of the checkpoint in its folder, or as another checkpoint.
_READ_AS_STATE = re.compile(
    r"checkpoint\.json|\.relight-.*|\.metadata|.*\.distcp|(meta|common|optimizer|scheduler|scaler)\.pt|optimizer\.bin"
    r"|(random_states_\d+\.pkl|rng_state(_\d+)?\.pth)|.*_(model|optim)_states\.pt"
)


def with_files_beside(output: Output, conversion: Conversion, destination: Folder, overwrite: bool) -> Output:
    """Adds the side files that the writer has left in `conversion` to its output."""
    if not isinstance(output, FolderOutput):
        if conversion.options.component is None:
            # The config is accounted for already, as something that the format does or doesn't record.
            left = [name for name in conversion.side_files if not is_the_config(name, conversion)]
            advice = " (end the destination with a slash to get a folder)" if conversion.to == "safetensors" else ""
            conversion.note(f"Left out, since a single file has no place for side files{advice}", left)
        return output

    clashing = [name for name in conversion.side_files if _clashes(name, output)]
    conversion.note("Left out, since they would be taken for a part of the checkpoint", clashing)
    beside: dict[str, Segment] = {}
    kept = []
    for name, content in conversion.side_files.items():
        if name in clashing:
            continue
        if name == CONFIG and (entry := destination.stat(CONFIG)) and not entry.is_folder:
            # People edit a config by hand and export again, so all that ever changes in theirs is the dtype.
            old = new = destination.read(CONFIG, MAX_SIZE)
            if overwrite and conversion.options.dtype is not None:
                new = config_with_dtype(old, dtypes.NAMES[conversion.options.dtype], must_name_it=True)
            if new != old:
                beside[name] = new
            if not is_compatible(new, conversion.side_file_bytes(name)):
                kept.append(name)
        elif _is_free(name, destination, conversion.options.existing, overwrite):
            beside[name] = content
        elif not _has_same_file(destination, name, conversion.side_file_bytes(name)):
            kept.append(name)
    conversion.note(f"Not written, since {destination} has others of these names. To get them, delete those", kept)
    return dataclasses.replace(output, beside=beside)


def _clashes(name: str, output: FolderOutput) -> bool:
    """Whether a side file, or a folder that it is in, has a name that readers take for a checkpoint's own file."""
    for path in (*folders_of(name), name):
        path = path.lower()  # Some file systems ignore case.
        if path in output.files or path.endswith(PENDING) or re.fullmatch(output.pattern, path):
            return True
        if WEIGHTS.fullmatch(path) or _READ_AS_STATE.fullmatch(path):
            return True
    return False


def _is_free(name: str, folder: Folder, existing: Collection[str], may_replace: bool) -> bool:
    """Whether a file may be written under `name`. A linked folder on the way could lead anywhere, so it may not."""
    *parents, base_name = name.split("/")
    if name.partition("/")[0] not in existing:
        return True
    for parent in parents:
        entry = folder.stat(parent)
        folder = folder.child(parent)
        if folder.is_link() or (entry and not entry.is_folder):
            return False
    entry = folder.stat(base_name)
    if entry is None:
        return may_replace or not folder.child(base_name).is_link()
    return may_replace and not entry.is_folder


def _has_same_file(folder: Folder, name: str, content: bytes) -> bool:
    folder_name, _, base_name = name.rpartition("/")
    if folder_name:
        folder = descendant(folder, folder_name)
    entry = folder.stat(base_name)
    if entry is None or entry.is_folder:
        return False
    return entry.size == len(content) and folder.read(base_name, entry.size) == content
