"""Files that desktops, notebooks and file systems leave in any folder that they touch."""

import re

_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.localized|\.directory|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints|lost\+found"
    r"|\.nfs[0-9a-f]+|\.fuse_hidden[0-9a-f]+|\.Trash.*|\.fseventsd|\.Spotlight-V100|@eaDir|\.gitkeep",
    re.IGNORECASE,
)


def is_litter(name: str) -> bool:
    """Whether a folder that holds only such entries counts as empty. They aren't ours, so they are never deleted."""
    return _LITTER.fullmatch(name) is not None
