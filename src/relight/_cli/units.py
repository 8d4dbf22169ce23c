"""Quantities as people read them."""

from collections.abc import Mapping

_SECONDS_IN = {"d": 86400, "h": 3600, "min": 60}


def size(count: float) -> str:
    """Writes a number of bytes in decimal units, as in "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:  # Any more would be rounded to 1000.0.
            decimals = 0 if unit == "B" else 1
            return f"{count:.{decimals}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def age(seconds: float) -> str:
    """Writes a time in the largest unit of which it has at least two, as in "90 min"."""
    for unit, length in _SECONDS_IN.items():
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(0, seconds) // 1:.0f} s"


def number(value: float) -> str:
    """Writes a number with five significant digits, or with all its whole digits if it is below a billion."""
    if isinstance(value, int):
        return str(value)
    if 1e4 <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{value:.5g}"


def figures(values: Mapping[str, float]) -> str:
    """Writes named numbers, as in "loss=0.25 acc=0.9"."""
    return " ".join(f"{name}={number(value)}" for name, value in values.items())


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun, as in "1 tensor" or "1,024 tensors"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
