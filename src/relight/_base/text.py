"""Wording that many messages share."""

from collections.abc import Iterable


def shorten(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """Joins the first `limit` items, and says how many were left out, as in "a, b and 3 more"."""
    names = [str(item) for item in items]
    shown = separator.join(names[:limit])
    if len(names) <= limit:
        return shown
    # A list with an item on each line gets a line for the count too.
    gap = separator if "\n" in separator else " "
    return f"{shown}{gap}and {len(names) - limit} more"
