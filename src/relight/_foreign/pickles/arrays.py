"""NumPy's values, made from their bytes alone: its own `__setstate__` methods trust what they are given.

Arrays of objects or records stay opaque.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from relight._foreign.limits import checked_shape
from relight._foreign.pickles.stand_ins import Builders

_SIMPLE = re.compile(r"[biufcSUMm]\d{1,8}")
_CORES = ("numpy.core", "numpy._core")


def _dtype(args: tuple[Any, ...], state: Any) -> Any:
    code, order = args[0], state[1]
    if not _SIMPLE.fullmatch(code) or order not in ("<", ">", "|", "="):
        return NotImplemented
    if code[0] in "Mm":
        unit, count = state[8][1][:2]
        unit = unit.decode() if isinstance(unit, bytes) else unit
        if not (unit.isalpha() and type(count) is int):
            raise ValueError("a NumPy time has no unit")
        code += "" if unit == "generic" else f"[{count}{unit}]"
    try:
        return np.dtype(order + code)
    except TypeError:  # such as another platform's long double
        return NotImplemented


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    data = data.encode() if type(data) is str else data  # from Python 2
    if not isinstance(dtype, np.dtype) or not isinstance(data, bytes | bytearray) or not dtype.itemsize:
        return NotImplemented
    if dtype.kind == "U" and np.frombuffer(data, dtype.byteorder + "u4").max(initial=0) > 0x10FFFF:
        raise ValueError("a NumPy string holds something that is no character")
    array = np.frombuffer(bytearray(data), dtype).reshape(checked_shape(shape), order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(checked_shape(axes))


def _array(args: tuple[Any, ...], state: Any) -> Any:
    if args[0].name != "numpy.ndarray":  # a subclass, with more state than this
        return NotImplemented
    shape, dtype, fortran, data = state[-4:]
    return _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _scalar(dtype: Any, data: Any = None) -> Any:
    if isinstance(dtype, np.dtype) and not dtype.itemsize:
        return dtype.type()
    array = _from_buffer(data, dtype, (), "C")
    return array if array is NotImplemented else array[()]


BUILDERS: Builders = {
    **{f"{core}.multiarray.scalar": _scalar for core in _CORES},
    **{f"{core}.numeric._frombuffer": _from_buffer for core in _CORES},
}
# These take the call's arguments and the state that follows it.
FINISHERS: dict[str, Callable[[tuple[Any, ...], Any], Any]] = {
    "numpy.dtype": _dtype,
    **{f"{core}.multiarray._reconstruct": _array for core in _CORES},
}
