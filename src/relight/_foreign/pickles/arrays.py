"""Builds NumPy's dtypes, scalars and arrays from their pickled bytes.

NumPy's own `__setstate__` methods trust what they are given, so they are never called.
Arrays of objects or records stay opaque.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from relight._foreign.limits import checked_shape
from relight._foreign.pickles.stand_ins import Builders

_SIMPLE_DTYPE = re.compile(r"[biufcSUMm]\d{1,8}")  # a kind and a size, such as "f4"; neither objects nor records
_CORES = ("numpy.core", "numpy._core")  # NumPy 2 renamed the module.


def _finish_dtype(args: tuple[Any, ...], state: Any) -> Any:
    code = args[0]
    byte_order = state[1]
    if not _SIMPLE_DTYPE.fullmatch(code) or byte_order not in ("<", ">", "|", "="):
        return NotImplemented
    is_time = code[0] in "Mm"
    if is_time:
        code += _time_unit(state)
    try:
        return np.dtype(byte_order + code)
    except TypeError:  # such as another platform's long double
        return NotImplemented


def _time_unit(dtype_state: Any) -> str:
    """Returns the suffix of a datetime's or timedelta's dtype, such as "[1ns]"."""
    time_metadata = dtype_state[8][1]
    unit, count = time_metadata[:2]
    if isinstance(unit, bytes):
        unit = unit.decode()
    if not unit.isalpha() or type(count) is not int:
        raise ValueError("a NumPy time has no unit")
    if unit == "generic":
        return ""
    return f"[{count}{unit}]"


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    if type(data) is str:  # Python 2 pickled bytes as strings, and the unpickler has decoded these.
        data = data.encode()
    if not isinstance(dtype, np.dtype) or not isinstance(data, bytes | bytearray) or not dtype.itemsize:
        return NotImplemented
    if dtype.kind == "U":
        code_points = np.frombuffer(data, dtype.byteorder + "u4")
        if code_points.max(initial=0) > sys.maxunicode:
            raise ValueError("a NumPy string holds something that is no character")
    flat = np.frombuffer(bytearray(data), dtype)  # The copy makes the array writable.
    array = flat.reshape(checked_shape(shape), order="F" if order == "F" else "C")
    if axes is None:
        return array
    return array.transpose(checked_shape(axes))


def _finish_array(args: tuple[Any, ...], state: Any) -> Any:
    array_class = args[0]
    if array_class.name != "numpy.ndarray":  # A subclass has more state than this can set.
        return NotImplemented
    shape, dtype, is_fortran, data = state[-4:]
    return _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _scalar(dtype: Any, data: Any = None) -> Any:
    is_empty_string = isinstance(dtype, np.dtype) and not dtype.itemsize
    if is_empty_string:
        return dtype.type()
    array = _from_buffer(data, dtype, (), "C")
    if array is NotImplemented:
        return NotImplemented
    return array[()]


BUILDERS: Builders = {
    **{f"{core}.multiarray.scalar": _scalar for core in _CORES},
    **{f"{core}.numeric._frombuffer": _from_buffer for core in _CORES},
}
# These values can be built only once their state has been read. Each function takes the arguments of the pickle's call
# and that state, and returns NotImplemented to leave the value opaque.
FINISHERS: dict[str, Callable[[tuple[Any, ...], Any], Any]] = {
    "numpy.dtype": _finish_dtype,
    **{f"{core}.multiarray._reconstruct": _finish_array for core in _CORES},
}
