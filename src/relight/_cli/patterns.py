"""The patterns by which a user picks paths in a tree."""

from fnmatch import fnmatchcase


def matches(pattern: str, path: str) -> bool:
    """Whether `path` contains `pattern`, or has a run of whole segments that fits the pattern's wildcards."""
    if pattern in path:
        return True
    has_wildcard = any(wildcard in pattern for wildcard in "*?[")
    return has_wildcard and fnmatchcase(f"/{path}/", f"*/{pattern}/*")
