import argparse
import collections
import dataclasses
import datetime
import enum
import itertools
import pathlib
import random
import typing
import zoneinfo

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.training import assert_same

import relight

DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.int16, torch.int32),
    *(torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
]


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 4), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    data = torch.randint(2 if dtype is torch.bool else 256, (64 * 16,), dtype=torch.uint8, generator=generator)
    tensor = data.view(dtype)[: int(np.prod(shape))].view(shape)
    if shape and draw(st.booleans()):
        tensor = tensor.transpose(0, -1)[:: draw(st.integers(1, 2))]
    return tensor


hashable = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(10**60), 10**60)
    | st.floats(allow_nan=False)
    | st.text(st.characters(exclude_categories=()))
    | st.binary()
    | st.builds(range, st.integers(), st.integers(), st.integers(1, 5))
    | st.datetimes(timezones=st.sampled_from([None, datetime.UTC, datetime.timezone(datetime.timedelta(hours=-3))]))
    | st.timedeltas()
    | st.builds(pathlib.Path, st.text("ab/."))
    | st.sampled_from([torch.float16, torch.device("cuda:1"), torch.Size([2, 3]), torch.Size()]),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)
numpy_dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes()
trees = st.recursive(
    hashable
    | st.floats()
    | st.complex_numbers()
    | tensors()
    | arrays.arrays(numpy_dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
    | arrays.arrays(arrays.scalar_dtypes(), ()).map(lambda array: array[()])
    | st.sets(hashable, max_size=3)
    | st.dictionaries(hashable, st.integers(), max_size=3).map(collections.Counter),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.builds(collections.deque, st.lists(inner, max_size=3), st.none() | st.integers(0, 4))
        | st.dictionaries(hashable | st.sampled_from(["a", "a/b", "1", 1, "__metadata__"]), inner, max_size=3)
        | st.dictionaries(hashable, inner, max_size=3).map(collections.OrderedDict)
        | st.builds(collections.defaultdict, st.sampled_from([None, list, int]), st.dictionaries(hashable, inner))
        | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3).map(lambda d: argparse.Namespace(**d))
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(tree=trees, compress=st.booleans())
def test_any_tree_comes_back_equal_in_value_and_type(tmp_path, tree, compress):
    relight.save({"tree": tree}, tmp_path / "c", compress=compress)
    assert_same(relight.load(tmp_path / "c"), {"tree": tree})
    state = {"tree": None}
    assert relight.restore(state, tmp_path / "c").exact
    assert_same(state["tree"], tree)
    assert relight.restore(state, tmp_path / "c").exact, "and again, over what it just made"
    assert_same(state["tree"], tree)


def round_trip(tmp_path, value, live=None):
    relight.save({"x": value}, tmp_path / "c")
    state = {"x": live}
    relight.restore(state, tmp_path / "c")
    return state["x"]


@pytest.mark.filterwarnings("ignore::UserWarning", "error::relight.CheckpointWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(4).to_sparse(),
        lambda: torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,)),
        lambda: torch.eye(4).to_sparse_csr(),
        lambda: torch.eye(4).to_sparse_csc(),
        lambda: torch.eye(4).to_sparse_bsr((2, 2)),
        lambda: torch.randn(3, dtype=torch.complex64).conj(),
        lambda: torch.randn(3, dtype=torch.complex64).conj().imag,
        lambda: torch.randn(3, dtype=torch.complex32),
        lambda: torch.randn(1).expand(3, 2),
        lambda: torch.nn.Parameter(torch.randn(2)),
        lambda: torch.randn(2, requires_grad=True),
        lambda: 10**5000,
        lambda: datetime.datetime(2020, 10, 25, 1, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/London")),
        lambda: np.arange(12).reshape(3, 4)[::-1, ::2],
        lambda: np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        lambda: np.array([(1, 2.5)], dtype=[("a", "<i2"), ("b", ">f4")]),
        lambda: np.array([[1, "a"], [None, (2,)]], dtype=object),
        lambda: np.str_("text"),
    ],
)
def test_unusual_values_come_back(tmp_path, make):
    value = make()
    assert_same(round_trip(tmp_path, value), value)
    assert_same(relight.load(tmp_path / "c")["x"], value)


@pytest.mark.filterwarnings("ignore::UserWarning", "error::relight.CheckpointWarning")
def test_quantized_and_nested_tensors_come_back(tmp_path):
    scales, zeros = torch.tensor([0.1, 0.2], dtype=torch.float64), torch.tensor([0, 3])
    whole = torch.quantize_per_tensor(torch.randn(4), 0.1, 3, torch.quint8)
    by_channel = torch.quantize_per_channel(torch.randn(2, 3), scales, zeros, 0, torch.qint8)
    nested = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)], layout=torch.jagged)
    back = round_trip(tmp_path, [whole, by_channel, nested])
    assert torch.equal(back[0], whole) and torch.equal(back[1], by_channel)
    assert back[2].layout is torch.jagged
    assert_same(back[2].unbind(), nested.unbind())


def test_containers_keep_their_identity_and_the_checkpoint_decides_their_contents(tmp_path):
    relight.save({"list": [1.5, 2.5], "dict": {2: "b", 1: "a"}, "tensor": torch.ones(2), "n": 7}, tmp_path / "c")
    state = {"list": [], "dict": {1: "old", "gone": 0}, "tensor": torch.zeros(2), "n": 0}
    before = dict(state)
    relight.restore(state, tmp_path / "c")
    assert_same(state, {"list": [1.5, 2.5], "dict": {2: "b", 1: "a"}, "tensor": torch.ones(2), "n": 7})
    assert all(state[name] is before[name] for name in ("list", "dict", "tensor"))


def test_one_placeholder_in_two_places_gets_both_values(tmp_path):
    stored = {"a": torch.ones(2), "b": torch.full((2,), 2.0), "c": [1], "d": [2]}
    zero, empty = torch.zeros(2), []
    assert_same(round_trip(tmp_path, stored, {"a": zero, "b": zero, "c": empty, "d": empty}), stored)


def test_a_numpy_array_is_filled_in_place(tmp_path):
    live = np.zeros((2, 3))
    assert round_trip(tmp_path, np.ones((2, 3)), live) is live
    assert live.sum() == 6


def test_a_defaultdict_takes_a_function_from_the_live_one(tmp_path):
    back = round_trip(tmp_path, collections.defaultdict(lambda: 5, a=1), collections.defaultdict(lambda: 5))
    assert (back["a"], back["new"]) == (1, 5)


def test_a_view_stores_only_its_own_elements_and_an_alias_is_stored_once(tmp_path):
    big = torch.arange(1_000_000.0)
    back = round_trip(tmp_path, {"view": big[5:15], "a": big[:20_000], "b": big[:20_000]})
    assert sum(file.stat().st_size for file in (tmp_path / "c").glob("*.safetensors")) < 90_000
    assert torch.equal(back["view"], big[5:15]) and back["a"] is back["b"]


class Phase(enum.Enum):
    WARM = 1
    MAIN = "main"


class Point(typing.NamedTuple):
    x: float
    phase: Phase


@dataclasses.dataclass
class Progress:
    seen: int = 0
    phase: Phase = Phase.WARM
    points: list[Point] = dataclasses.field(default_factory=list)


def test_dataclasses_named_tuples_and_enums_are_rebuilt_as_the_live_types(tmp_path):
    stored, live = Progress(3, Phase.MAIN, [Point(0.5, Phase.MAIN)]), Progress()
    assert round_trip(tmp_path, stored, live) is live
    assert_same(live, stored)
    assert relight.load(tmp_path / "c")["x"] == {"seen": 3, "phase": "main", "points": [(0.5, "main")]}


def test_a_class_that_nothing_names_comes_back_as_data_with_a_note(tmp_path):
    relight.save({"x": [Progress(3)]}, tmp_path / "c")
    state = {"x": []}
    restored = relight.restore(state, tmp_path / "c")
    assert state["x"][0]["seen"] == 3
    assert not restored.exact and "relight.register(Progress)" in restored.notes[0]


def test_a_dataclass_can_be_the_state(tmp_path):
    relight.save(Progress(3, Phase.MAIN), tmp_path / "c")
    live = Progress()
    relight.restore(live, tmp_path / "c")
    assert live == Progress(3, Phase.MAIN)


def test_registered_classes_come_back(tmp_path):
    class Interval:
        def __init__(self, low, high):
            self.low, self.high = low, high

    @relight.register
    @dataclasses.dataclass(frozen=True)
    class Key:
        name: str

    with pytest.raises(relight.UnsupportedValueError, match="Interval"):
        relight.save({"x": Interval(1, 2)}, tmp_path / "c")
    relight.register(Interval, encode=lambda i: (i.low, i.high), decode=lambda pair: Interval(*pair))
    for back in (round_trip(tmp_path, {Key("a"): Interval(torch.ones(1), 2)}), relight.load(tmp_path / "c")["x"]):
        assert type(back[Key("a")]) is Interval and back[Key("a")].low.item() == 1


@pytest.mark.parametrize("arguments", [{}, {"encode": repr}])
def test_registering_an_ordinary_class_needs_both_functions(arguments):
    with pytest.raises(TypeError, match="encode= and decode="):
        relight.register(itertools.count, **arguments)


def cycle():
    items = []
    items += [items, items]
    return items


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: lambda: 0, "function"),
        (object, "object"),
        (cycle, "inside itself"),
        (lambda: torch.ones(2).as_subclass(Tagged), "Tagged"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.utils.data.DataLoader([1]), "resumable"),
    ],
)
def test_an_unsupported_value_is_named_before_a_byte_is_written(tmp_path, make, words):
    with pytest.raises(relight.UnsupportedValueError, match=f"extra/hooks/1.*{words}"):
        relight.save({"extra": {"hooks": [0, make()]}}, tmp_path / "c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand(1, generator=g).item()),
        (random.Random, lambda g: g.gauss()),
        (np.random.default_rng, lambda g: g.random()),
        (np.random.RandomState, lambda g: g.randn()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
    ],
)
def test_generators_go_on_where_they_were(tmp_path, make, draw):
    stored, live = make(1), make(2)
    draw(stored)
    assert round_trip(tmp_path, stored, live) is live
    assert [draw(live) for _ in range(3)] == [draw(stored) for _ in range(3)]


def test_the_global_generators_are_restored_only_when_asked(tmp_path):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    relight.save({}, tmp_path / "c")
    expected = draw()
    relight.restore({}, tmp_path / "c")
    assert set(draw()).isdisjoint(expected)
    relight.restore({}, tmp_path / "c", rng=True)
    assert draw() == expected
