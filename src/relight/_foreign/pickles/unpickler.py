"""The stack machine that runs a pickle's instructions, and builds only data.

The standard unpickler won't do even with `find_class` overridden: it allocates whatever length or memo index the
bytes claim, sets attributes on whatever it is given, and overflows the C stack hashing a deeply nested key.
"""

import argparse
import codecs
import collections
import pickle
import struct
from collections.abc import Callable
from typing import Any

from relight._base.tree import MAX_DEPTH, Node
from relight._foreign.pickles import arrays, standard_types
from relight._foreign.pickles.byte_cursor import ByteCursor, CutShortError
from relight._foreign.pickles.stand_ins import Builders, Global, Instance, modern_name
from relight._torch.dtypes import BY_NAME

_U1 = struct.Struct("B")
_U2 = struct.Struct("<H")
_U4 = struct.Struct("<I")
_U8 = struct.Struct("<Q")
_I4 = struct.Struct("<i")
_DOUBLE = struct.Struct(">d")

_LONG_BINPUT = ord(pickle.LONG_BINPUT)
_BININT1 = ord(pickle.BININT1)
_BINGET = ord(pickle.BINGET)
_STOP = ord(pickle.STOP)

_SIZED_TYPES = (str, bytes, bytearray, list, tuple, dict, set, frozenset)
_HASHING_BUILDERS = {"builtins.set", "builtins.frozenset", "collections.OrderedDict", "collections.Counter"}


class Unpickler(ByteCursor):
    """Reads the pickles in `data`, one for each call of `load`. Only one thread may use it.

    A malformed pickle raises one of the built-in errors that `limits.parsing` translates.

    Args:
        data: The bytes of one or more pickles.
        builders: What to build besides Python's and NumPy's plain types. Any other call becomes an `Instance`.
        load_persistent: Turns a reference to data outside the pickle, such as a storage, into a value.

    Attributes:
        classes: The full names of the classes and functions that the pickles so far have referred to.
    """

    def __init__(self, data: bytes, builders: Builders, load_persistent: Callable[[Any], Any] | None = None) -> None:
        super().__init__(data)
        self.classes: set[str] = set()
        self._builders = {**standard_types.BUILDERS, **arrays.BUILDERS, **builders}
        self._load_persistent = load_persistent
        self._stack: list[Any] = []  # the values since the latest MARK
        self._outer_stacks: list[list[Any]] = []  # the stack as it was at each MARK that is still open
        self._memo: dict[int, Any] = {}
        # Two bytes can refer to a large value again, so work that depends on a value's size is rationed.
        self._work_left = 16 * len(data) + (1 << 20)

    def load(self) -> Any:
        try:
            return self._run()
        except (IndexError, struct.error):
            # The instructions that `_run` does inline don't check for the end of the data.
            if self.position + _U4.size >= len(self._data):
                raise CutShortError from None
            raise
        finally:
            self._stack = []
            self._outer_stacks = []
            self._memo = {}

    def _run(self) -> Any:
        # This loop is most of the time that opening a file takes, so it keeps its state in locals. Half of a state
        # dict's instructions are the first three here, which are therefore done inline, without a call.
        data = self._data
        memo = self._memo
        position = self.position
        try:
            while True:
                code = data[position]
                if code == _LONG_BINPUT:
                    memo[_U4.unpack_from(data, position + 1)[0]] = self._stack[-1]
                    position += 5
                elif code == _BININT1:
                    self._stack.append(data[position + 1])
                    position += 2
                elif code == _BINGET:
                    value = memo[data[position + 1]]
                    if type(value) is Instance:
                        value = _current(value)
                    self._stack.append(value)
                    position += 2
                else:
                    self.position = position + 1
                    if handler := _VALUES.get(code):
                        value = handler(self)  # This may replace `_stack`, so it comes before `append` is looked up.
                        self._stack.append(value)
                    elif handler := _ACTIONS.get(code):
                        handler(self)
                    elif code == _STOP:
                        return self._stack.pop()
                    else:
                        raise ValueError(f"byte {position} of its pickle is no instruction that can be read as data")
                    position = self.position
        finally:
            self.position = max(self.position, position)

    def _spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise ValueError("its pickle expands far beyond its own size")

    def _mark(self) -> None:
        self._outer_stacks.append(self._stack)
        self._stack = []

    def _pop_marked(self) -> list[Any]:
        """Removes and returns the values since the latest MARK."""
        items = self._stack
        self._stack = self._outer_stacks.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        if len(self._stack) < count:
            raise ValueError("its pickle uses a value that isn't there")
        items = self._stack[-count:]
        del self._stack[-count:]
        return items

    def _memoize(self, index: int) -> None:
        self._memo[index] = self._stack[-1]

    def _checked_keys(self, keys: Any, depth: int = 0) -> Any:
        """Returns `keys`, having made sure that hashing them neither recurses too deep nor takes too long."""
        if depth > MAX_DEPTH:
            raise ValueError(f"a key is nested more than {MAX_DEPTH} deep")
        for key in keys:
            if type(key) in (tuple, frozenset):
                self._spend(len(key))
                self._checked_keys(key, depth + 1)
            elif type(key) is int:
                self._spend(key.bit_length() // 64)
        return keys

    def _pairs(self, items: list[Any]) -> list[tuple[Any, Any]]:
        """Pairs up a list in which keys and values alternate."""
        return list(zip(self._checked_keys(items[::2]), items[1::2], strict=True))

    def _top_container(self, empty: dict[Any, Any] | list[Any]) -> Any:
        """Returns the container on top of the stack. An object that acts as one keeps its items in `empty`."""
        target = self._stack[-1]
        if type(target) is not Instance:
            return target
        if target.content is None:
            target.hold(empty)
        return target.content

    def _set_items(self, items: list[Any]) -> None:
        target = self._top_container({})
        if not isinstance(target, dict):
            raise ValueError("its pickle sets an item of something that isn't a dict")
        for key, value in self._pairs(items):
            target[key] = value

    def _extend(self, items: list[Any]) -> None:
        self._top_container([]).extend(items)

    def _add_to_set(self, items: list[Any]) -> None:
        set.update(self._stack[-1], self._checked_keys(items))  # Called this way, it refuses anything but a set.

    def _global(self, module: str, name: str) -> Any:
        """Returns a stand-in for a class or function, or the real thing for one of torch's dtypes."""
        if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
            raise ValueError("its pickle names a class with something that isn't a name")
        full_name = modern_name(module, name)
        self.classes.add(full_name)
        if module == "torch" and name in BY_NAME:
            return BY_NAME[name]
        return Global(full_name)

    def _global_from_lines(self) -> Any:
        module = self._line().decode()
        name = self._line().decode()
        return self._global(module, name)

    def _call(self, function: Any, args: Any, keywords: Any = None) -> Any:
        """Returns what a builder makes of a call, or else an `Instance` that records it. This runs for each tensor."""
        if not isinstance(function, Global | Instance) or type(args) is not tuple:
            raise ValueError("its pickle calls something that isn't a class or function")
        self._spend(len(args))
        if isinstance(function, Instance):  # such as a method, fetched by `getattr`
            return Instance(function.name, (function, *args))
        if function.name == "torch._tensor._rebuild_from_type_v2":  # Its arguments describe a second call.
            inner_function, subclass, inner_args, state = args
            return self._builders[function.name](self._call(inner_function, inner_args), subclass, state)
        if keywords:
            return Instance(function.name, (*args, keywords))
        if builder := self._builders.get(function.name):
            self._spend(sum([len(arg) for arg in args if isinstance(arg, _SIZED_TYPES)]))
            if args and function.name in _HASHING_BUILDERS:
                self._checked_keys(_keys_given_to(function.name, args[0]))
            value = builder(*args)
            if value is not NotImplemented:
                return value
        return Instance(function.name, args)

    def _call_first(self, items: list[Any]) -> Any:
        return self._call(items[0], tuple(items[1:]))

    def _set_state(self) -> None:
        """Does what `__setstate__` would, for the few types whose state is safe to set."""
        state = self._stack.pop()
        target = self._stack[-1]
        if type(target) is Instance:
            self._set_instance_state(target, state)
        elif type(target) is argparse.Namespace:
            self._spend(len(state))
            vars(target).update({key: value for key, value in state.items() if type(key) is str})
        elif type(target) is collections.OrderedDict:
            versions = state.get("_metadata")
            if isinstance(versions, dict):
                self._spend(sum(1 + len(entry) for entry in versions.values() if isinstance(entry, dict)))
                vars(target)["_metadata"] = standard_types.module_versions(versions)
        elif not isinstance(target, Node):  # An old torch gives a parameter its flags again, which can be ignored.
            raise ValueError("its pickle sets the state of something that has none")

    def _set_instance_state(self, target: Instance, state: Any) -> None:
        """Records the state. A NumPy array or dtype is complete with it, and then takes its stand-in's place."""
        target.state = state
        if finish := arrays.FINISHERS.get(target.name):
            self._spend(sum(len(item) for item in state if isinstance(item, _SIZED_TYPES)) + len(state))
            value = finish(target.args, state)
            if value is not NotImplemented:
                target.replacement = value
                self._stack[-1] = value

    def _persistent(self, identity: Any) -> Any:
        if self._load_persistent is None:
            raise ValueError("its pickle refers to data outside itself")
        return self._load_persistent(identity)


def _current(value: Any) -> Any:
    """Returns a value from the memo, or what has replaced it since it was put there."""
    if type(value) is Instance and value.replacement is not None:
        return value.replacement
    return value


def _keys_given_to(builder_name: str, items: Any) -> Any:
    if builder_name == "collections.OrderedDict" and not isinstance(items, dict):
        return [pair[0] for pair in items]
    return items


def _old_string(data: bytes) -> str | bytes:
    """Python 2 had one type for text and bytes, so whatever decodes is taken to be text."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _old_int(line: bytes) -> int:
    """Protocols 0 and 1 write False and True as the ints "00" and "01"."""
    if line in (b"00", b"01"):
        return line == b"01"
    return int(line)


def _by_code(table: dict[bytes, Callable[[Unpickler], Any]]) -> dict[int, Callable[[Unpickler], Any]]:
    return {ord(opcode): handler for opcode, handler in table.items()}


# The instructions whose result is pushed on the stack. `m` is the machine, and `pickletools` explains each opcode.
_VALUES = _by_code(
    {
        pickle.NONE: lambda m: None,
        pickle.NEWTRUE: lambda m: True,
        pickle.NEWFALSE: lambda m: False,
        pickle.INT: lambda m: _old_int(m._line()),
        pickle.BININT: lambda m: m._number(_I4),
        pickle.BININT2: lambda m: m._number(_U2),
        pickle.LONG: lambda m: int(m._line().removesuffix(b"L")),
        pickle.LONG1: lambda m: int.from_bytes(m._bytes(_U1), "little", signed=True),
        pickle.LONG4: lambda m: int.from_bytes(m._bytes(_I4), "little", signed=True),
        pickle.FLOAT: lambda m: float(m._line()),
        pickle.BINFLOAT: lambda m: m._number(_DOUBLE),
        pickle.STRING: lambda m: _old_string(codecs.decode(m._line()[1:-1], "unicode-escape").encode("latin-1")),
        pickle.BINSTRING: lambda m: _old_string(m._bytes(_I4)),
        pickle.SHORT_BINSTRING: lambda m: _old_string(m._bytes(_U1)),
        pickle.UNICODE: lambda m: m._line().decode("raw-unicode-escape"),
        pickle.SHORT_BINUNICODE: lambda m: m._text(_U1),
        pickle.BINUNICODE: lambda m: m._text(_U4),
        pickle.BINUNICODE8: lambda m: m._text(_U8),
        pickle.SHORT_BINBYTES: lambda m: m._bytes(_U1),
        pickle.BINBYTES: lambda m: m._bytes(_U4),
        pickle.BINBYTES8: lambda m: m._bytes(_U8),
        pickle.BYTEARRAY8: lambda m: bytearray(m._bytes(_U8)),
        pickle.EMPTY_TUPLE: lambda m: (),
        pickle.TUPLE1: lambda m: tuple(m._pop(1)),
        pickle.TUPLE2: lambda m: tuple(m._pop(2)),
        pickle.TUPLE3: lambda m: tuple(m._pop(3)),
        pickle.TUPLE: lambda m: tuple(m._pop_marked()),
        pickle.EMPTY_LIST: lambda m: [],
        pickle.LIST: Unpickler._pop_marked,
        pickle.EMPTY_DICT: lambda m: {},
        pickle.DICT: lambda m: dict(m._pairs(m._pop_marked())),
        pickle.EMPTY_SET: lambda m: set(),
        pickle.FROZENSET: lambda m: frozenset(m._checked_keys(m._pop_marked())),
        pickle.DUP: lambda m: m._stack[-1],
        pickle.GET: lambda m: _current(m._memo[int(m._line())]),
        pickle.LONG_BINGET: lambda m: _current(m._memo[m._number(_U4)]),
        pickle.GLOBAL: Unpickler._global_from_lines,
        pickle.STACK_GLOBAL: lambda m: m._global(*m._pop(2)),
        pickle.REDUCE: lambda m: m._call(*m._pop(2)),
        pickle.NEWOBJ: lambda m: m._call(*m._pop(2)),
        pickle.NEWOBJ_EX: lambda m: m._call(*m._pop(3)),
        pickle.INST: lambda m: m._call_first([m._global_from_lines(), *m._pop_marked()]),
        pickle.OBJ: lambda m: m._call_first(m._pop_marked()),
        pickle.BINPERSID: lambda m: m._persistent(m._stack.pop()),
    }
)
# The instructions that push nothing.
_ACTIONS = _by_code(
    {
        pickle.PROTO: lambda m: m._take(1),
        pickle.FRAME: lambda m: m._take(8),
        pickle.MARK: Unpickler._mark,
        pickle.POP: lambda m: m._stack.pop() if m._stack else m._pop_marked(),
        pickle.POP_MARK: Unpickler._pop_marked,
        pickle.PUT: lambda m: m._memoize(int(m._line())),
        pickle.BINPUT: lambda m: m._memoize(m._number(_U1)),
        pickle.MEMOIZE: lambda m: m._memoize(len(m._memo)),
        pickle.APPEND: lambda m: m._extend(m._pop(1)),
        pickle.APPENDS: lambda m: m._extend(m._pop_marked()),
        pickle.SETITEM: lambda m: m._set_items(m._pop(2)),
        pickle.SETITEMS: lambda m: m._set_items(m._pop_marked()),
        pickle.ADDITEMS: lambda m: m._add_to_set(m._pop_marked()),
        pickle.BUILD: Unpickler._set_state,
        pickle.READONLY_BUFFER: lambda m: None,
    }
)
