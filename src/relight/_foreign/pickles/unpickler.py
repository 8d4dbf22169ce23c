"""The pickle stack machine.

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
from relight._foreign.pickles.stand_ins import Builders, Global, Instance, modern_name
from relight._torch.dtypes import BY_NAME

_U1, _U2, _U4, _U8, _I4, _DOUBLE = (struct.Struct(code) for code in ("B", "<H", "<I", "<Q", "<i", ">d"))
_LONG_BINPUT, _BININT1, _BINGET, _STOP = pickle.LONG_BINPUT + pickle.BININT1 + pickle.BINGET + pickle.STOP
_SIZED = (str, bytes, bytearray, list, tuple, dict, set, frozenset)
_KEYED = {"builtins.set", "builtins.frozenset", "collections.OrderedDict", "collections.Counter"}


class CutShortError(EOFError):
    def __init__(self) -> None:
        super().__init__("it is cut short, in the middle of a pickle")


class Unpickler:
    """Reads the pickles in `data`, one after another. Malformed ones raise what `limits.parsing` translates."""

    def __init__(self, data: bytes, builders: Builders, persistent: Callable[[Any], Any] | None = None) -> None:
        self.position = 0
        self.classes: set[str] = set()
        self._data = data
        self._builders = {**standard_types.BUILDERS, **arrays.BUILDERS, **builders}
        self._persistent = persistent
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        # Two bytes can refer to a large value again, so work that depends on a value's size is rationed.
        self._allowance = 16 * len(data) + (1 << 20)

    def load(self) -> Any:
        try:
            return self._run()
        except (IndexError, struct.error):
            if self.position + _U4.size >= len(self._data):
                raise CutShortError from None
            raise
        finally:
            self._stack, self._marks, self._memo = [], [], {}

    def _run(self) -> Any:
        # Half of a state dict's instructions are these first three, so they are done without a call.
        data, memo, position = self._data, self._memo, self.position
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
                    self._stack.append(_current(value) if type(value) is Instance else value)
                    position += 2
                else:
                    self.position = position + 1
                    if step := _VALUES.get(code):
                        value = step(self)
                        self._stack.append(value)
                    elif step := _ACTIONS.get(code):
                        step(self)
                    elif code == _STOP:
                        return self._stack.pop()
                    else:
                        raise ValueError(f"byte {position} of its pickle is no instruction that can be read as data")
                    position = self.position
        finally:
            self.position = max(self.position, position)

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if size < 0 or self.position > len(self._data):
            raise CutShortError
        return self._data[start : self.position]

    def _number(self, layout: struct.Struct) -> Any:
        start, self.position = self.position, self.position + layout.size
        if self.position > len(self._data):
            raise CutShortError
        return layout.unpack_from(self._data, start)[0]

    def _bytes(self, length: struct.Struct) -> bytes:
        return self._take(self._number(length))

    def _text(self, length: struct.Struct) -> str:
        return self._bytes(length).decode("utf-8", "surrogatepass")

    def _line(self) -> bytes:
        return self._take(self._data.find(b"\n", self.position) - self.position + 1 or -1)[:-1]

    def _spend(self, work: int) -> None:
        self._allowance -= work
        if self._allowance < 0:
            raise ValueError("its pickle expands far beyond its own size")

    def _mark(self) -> None:
        self._marks.append(self._stack)
        self._stack = []

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._marks.pop()
        return items

    def _top(self, count: int) -> list[Any]:
        if len(self._stack) < count:
            raise ValueError("its pickle uses a value that isn't there")
        items = self._stack[-count:]
        del self._stack[-count:]
        return items

    def _put(self, index: int) -> None:
        self._memo[index] = self._stack[-1]

    def _keys(self, keys: Any, depth: int = 0) -> Any:
        """Returns `keys`, having made sure that hashing them is safe."""
        if depth > MAX_DEPTH:
            raise ValueError(f"a key is nested more than {MAX_DEPTH} deep")
        for key in keys:
            if type(key) in (tuple, frozenset):
                self._spend(len(key))
                self._keys(key, depth + 1)
            elif type(key) is int:
                self._spend(key.bit_length() >> 6)
        return keys

    def _pairs(self, items: list[Any]) -> list[tuple[Any, Any]]:
        return list(zip(self._keys(items[::2]), items[1::2], strict=True))

    def _collection(self, empty: Any) -> Any:
        """The container on top of the stack, or the content of an object that acts as one."""
        target = self._stack[-1]
        if type(target) is Instance:
            return (target.holding(empty) if target.content is None else target).content
        return target

    def _set_items(self, items: list[Any]) -> None:
        target = self._collection({})
        if not isinstance(target, dict):
            raise ValueError("its pickle sets an item of something that isn't a dict")
        for key, value in self._pairs(items):
            target[key] = value

    def _extend(self, items: list[Any]) -> None:
        self._collection([]).extend(items)

    def _add(self, items: list[Any]) -> None:
        set.update(self._stack[-1], self._keys(items))

    def _global(self, module: str, name: str) -> Any:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
            raise ValueError("its pickle names a class with something that isn't a name")
        full = modern_name(module, name)
        self.classes.add(full)
        return BY_NAME[name] if module == "torch" and name in BY_NAME else Global(full)

    def _named_global(self) -> Any:
        return self._global(self._line().decode(), self._line().decode())

    def _call(self, function: Any, args: Any, keywords: Any = None) -> Any:
        if not isinstance(function, Global | Instance) or type(args) is not tuple:
            raise ValueError("its pickle calls something that isn't a class or function")
        self._spend(len(args))
        if isinstance(function, Instance):  # such as a method, fetched by `getattr`
            return Instance(function.name, (function, *args))
        if function.name == "torch._tensor._rebuild_from_type_v2":
            inner, kind, inner_args, state = args
            return self._builders[function.name](self._call(inner, inner_args), kind, state)
        if keywords:
            return Instance(function.name, (*args, keywords))
        if builder := self._builders.get(function.name):
            self._spend(sum([len(arg) for arg in args if isinstance(arg, _SIZED)]))
            if function.name in _KEYED and args:
                pairs = function.name == "collections.OrderedDict" and not isinstance(args[0], dict)
                self._keys([pair[0] for pair in args[0]] if pairs else args[0])
            if (value := builder(*args)) is not NotImplemented:
                return value
        return Instance(function.name, args)

    def _old_instance(self, items: list[Any]) -> Any:
        return self._call(items[0], tuple(items[1:]))

    def _build(self) -> None:
        state = self._stack.pop()
        target = self._stack[-1]
        if type(target) is Instance:
            target.state = state
            if finish := arrays.FINISHERS.get(target.name):
                self._spend(sum(len(part) for part in state if isinstance(part, _SIZED)) + len(state))
                if (value := finish(target.args, state)) is not NotImplemented:
                    self._stack[-1] = target.replacement = value
        elif type(target) is argparse.Namespace:
            self._spend(len(state))
            vars(target).update({key: value for key, value in state.items() if type(key) is str})
        elif type(target) is collections.OrderedDict:
            if isinstance(versions := state.get("_metadata"), dict):
                self._spend(sum(1 + len(entry) for entry in versions.values() if isinstance(entry, dict)))
                vars(target)["_metadata"] = standard_types.module_versions(versions)
        elif not isinstance(target, Node):  # old parameters restate their flags
            raise ValueError("its pickle sets the state of something that has none")

    def _stored(self, identity: Any) -> Any:
        if self._persistent is None:
            raise ValueError("its pickle refers to data outside itself")
        return self._persistent(identity)


def _current(value: Any) -> Any:
    return value.replacement if type(value) is Instance and value.replacement is not None else value


def _old_string(data: bytes) -> str | bytes:
    """Python 2 had one type for text and bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _old_int(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line)


def _by_code(table: dict[bytes, Callable[[Unpickler], Any]]) -> dict[int, Callable[[Unpickler], Any]]:
    return {opcode[0]: step for opcode, step in table.items()}


# Instructions whose result is pushed.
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
        pickle.TUPLE1: lambda m: tuple(m._top(1)),
        pickle.TUPLE2: lambda m: tuple(m._top(2)),
        pickle.TUPLE3: lambda m: tuple(m._top(3)),
        pickle.TUPLE: lambda m: tuple(m._marked()),
        pickle.EMPTY_LIST: lambda m: [],
        pickle.LIST: Unpickler._marked,
        pickle.EMPTY_DICT: lambda m: {},
        pickle.DICT: lambda m: dict(m._pairs(m._marked())),
        pickle.EMPTY_SET: lambda m: set(),
        pickle.FROZENSET: lambda m: frozenset(m._keys(m._marked())),
        pickle.DUP: lambda m: m._stack[-1],
        pickle.GET: lambda m: _current(m._memo[int(m._line())]),
        pickle.LONG_BINGET: lambda m: _current(m._memo[m._number(_U4)]),
        pickle.GLOBAL: Unpickler._named_global,
        pickle.STACK_GLOBAL: lambda m: m._global(*m._top(2)),
        pickle.REDUCE: lambda m: m._call(*m._top(2)),
        pickle.NEWOBJ: lambda m: m._call(*m._top(2)),
        pickle.NEWOBJ_EX: lambda m: m._call(*m._top(3)),
        pickle.INST: lambda m: m._old_instance([m._named_global(), *m._marked()]),
        pickle.OBJ: lambda m: m._old_instance(m._marked()),
        pickle.BINPERSID: lambda m: m._stored(m._stack.pop()),
    }
)
_ACTIONS = _by_code(
    {
        pickle.PROTO: lambda m: m._take(1),
        pickle.FRAME: lambda m: m._take(8),
        pickle.MARK: Unpickler._mark,
        pickle.POP: lambda m: m._stack.pop() if m._stack else m._marked(),
        pickle.POP_MARK: Unpickler._marked,
        pickle.PUT: lambda m: m._put(int(m._line())),
        pickle.BINPUT: lambda m: m._put(m._number(_U1)),
        pickle.MEMOIZE: lambda m: m._put(len(m._memo)),
        pickle.APPEND: lambda m: m._extend(m._top(1)),
        pickle.APPENDS: lambda m: m._extend(m._marked()),
        pickle.SETITEM: lambda m: m._set_items(m._top(2)),
        pickle.SETITEMS: lambda m: m._set_items(m._marked()),
        pickle.ADDITEMS: lambda m: m._add(m._marked()),
        pickle.BUILD: Unpickler._build,
        pickle.READONLY_BUFFER: lambda m: None,
    }
)
