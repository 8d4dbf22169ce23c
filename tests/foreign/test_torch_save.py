"""Whatever `torch.save` can write comes back as `torch.load` gives it, and no code runs."""

import argparse
import collections
import datetime
import pathlib
import sys
import types
import zipfile

import numpy as np
import omegaconf
import pytest
import torch
from support.foreign import assert_same, rezip, states, trained
from torch import nn

import relight

PLAIN = [
    *(None, True, -(2**70), 1.5, 2 - 3j, "é\n\\", b"", b"\0\xff", bytearray(b"ab"), (), (1, (2, 3), 4, 5)),
    *({1, 2}, frozenset("a"), range(1, 9, 2), {(1, "a"): 2}, collections.deque([1, 2], 5), collections.Counter("aab")),
    *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), argparse.Namespace(lr=0.1, on=[1])),
    *(pathlib.Path("a/b"), datetime.timedelta(1, 2), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)),
    *(torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3])),
    *(np.float32(0.5), np.bool_(True), np.str_("ab"), np.str_(""), np.datetime64("2020-01-02"), np.dtype("int16")),
]
ARRAYS = [
    *(np.arange(6.0).reshape(2, 3), np.asfortranarray(np.arange(6).reshape(2, 3)), np.zeros((0, 2)), np.array(3)),
    *(np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2), np.array(["a", "bc"]), np.arange(3, dtype=">i4")),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_protocol_and_layout_loads(path, protocol, zipped):
    state = states(trained())
    saved = {"state": state, "plain": PLAIN, "arrays": ARRAYS}
    torch.save(saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    loaded = relight.load(path)
    assert_same(loaded["state"], state)
    assert loaded["state"]["model"]._metadata == state["model"]._metadata
    assert [(type(value), value) for value in loaded["plain"]] == [(type(value), value) for value in PLAIN]
    for found, wanted in zip(loaded["arrays"], ARRAYS, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_legacy_pickle_longer_than_the_first_read_loads(path):
    saved = {"text": "x" * 3_000_000, "tensor": torch.arange(5)}
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    assert_same(relight.load(path), saved)


@pytest.mark.parametrize("options", [{}, {"zip64": True}, {"compression": zipfile.ZIP_DEFLATED}], ids=str)
def test_repacked_zip_loads(path, options):
    large = torch.arange(2_500_000, dtype=torch.float32)
    saved = {"large": large, "end": large[-3:], "turned": large.view(500, -1).t(), "odd": torch.ones(3).double()}
    torch.save(saved, path)
    rezip(path, **options)
    assert_same(relight.load(path), saved)
    relight.open(path).verify()


def test_file_without_crcs_loads(path):
    state = states(trained())
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(relight.load(path), state)
    relight.open(path).verify()


def test_file_from_a_gpu_loads_without_one(path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save({"w": torch.arange(3.0)}, path)
    assert b"cuda:3" in path.read_bytes()
    assert_same(relight.load(path), {"w": torch.arange(3.0)})


@pytest.mark.filterwarnings("ignore::UserWarning", "error::relight.CheckpointWarning")
def test_every_kind_of_tensor_loads(path):
    values, complex_values = torch.randn(4, 4), torch.randn(3, dtype=torch.complex64)
    tagged = torch.ones(2)
    tagged.note = "an attribute"
    saved = {
        "conjugate": complex_values.conj(),
        "negative": complex_values.clone().conj().imag,
        "tagged": tagged,
        "parameter": nn.Parameter(values),
        "frozen": nn.Parameter(values + 1, requires_grad=False),
        "csc": values.relu().to_sparse_csc(),
        "bsr": values.relu().to_sparse_bsr((2, 2)),
        "per_tensor": torch.quantize_per_tensor(values, 0.1, 3, torch.qint8),
        "per_channel": torch.quantize_per_channel(values, torch.rand(4) + 0.1, torch.arange(4), 1, torch.quint8),
    }
    torch.save(saved, path)
    loaded = relight.load(path)
    assert_same(loaded, saved)
    assert (type(loaded["parameter"]), loaded["parameter"].requires_grad) == (nn.Parameter, True)
    assert not loaded["frozen"].requires_grad


def test_tied_names_share_a_tensor(path):
    weight = torch.ones(3)
    torch.save({"a": weight.detach(), "b": weight.detach()}, path)
    loaded = relight.load(path)
    assert loaded["a"] is loaded["b"]


def test_nothing_is_imported_or_called(path, tmp_path, monkeypatch):
    module = types.ModuleType("gone")
    exec("class Thing: pass\nclass Settings(dict): pass", vars(module))
    monkeypatch.setitem(sys.modules, "gone", module)

    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    thing = module.Thing()
    thing.weight, thing.itself = torch.arange(3), thing
    torch.save({"thing": thing, "call": Toucher(), "config": module.Settings(lr=0.1)}, path)
    monkeypatch.delitem(sys.modules, "gone")

    loaded = relight.load(path)

    assert (loaded["thing"].name, loaded["call"].args) == ("gone.Thing", (str(tmp_path / "touched"), "w"))
    assert torch.equal(loaded["thing"].state["weight"], torch.arange(3))
    assert loaded["thing"].state["itself"] is loaded["thing"]
    assert relight.open(path).config == {"lr": 0.1}
    assert not (tmp_path / "touched").exists()


def test_omegaconf_is_read_as_plain_settings(path):
    settings = {"lr": 0.1, "data": {"splits": [1, 2], "name": None, "root": "${lr}"}}
    torch.save({"model": {"w": torch.ones(1)}, "cfg": omegaconf.OmegaConf.create(settings)}, path)
    assert relight.open(path).config == relight.open(path).read("cfg") == settings


@pytest.mark.parametrize("zipped", [True, False])
def test_objects_pickled_whole_restore(path, zipped):
    saved, live = trained(), trained(seed=1, steps=0)
    saved["model"].register_buffer("scratch", torch.ones(1), persistent=False)
    torch.save({**saved, "model": nn.DataParallel(saved["model"])}, path, _use_new_zipfile_serialization=zipped)
    relight.restore(live, path)
    assert_same(states(live), states(saved))


@pytest.mark.parametrize(
    "keys",
    [
        ("state_dict", "optim", "lr_scheduler"),
        ("net", "opt", "sched"),
        ("MODEL_STATE", "OPTIMIZER_STATE", "SCHEDULER_STATE"),
        ("modelStateDict", "optimizer_dict", "lr_scheduler_state_dict"),
        ("my_model", "main_optimizer", "scheduler"),
    ],
    ids="+".join,
)
def test_usual_keys_get_our_names(path, keys):
    saved, live = states(trained()), trained(seed=1, steps=0)
    torch.save({**dict(zip(keys, saved.values(), strict=True)), "epoch": np.int64(3), "step": torch.tensor(7)}, path)
    restored = relight.restore(live, path)
    assert_same(states(live), saved)
    assert (restored.step, restored.epoch) == (7, 3)


def test_tuple_of_state_dicts_gets_our_names(path):
    saved = states(trained())
    torch.save((saved["model"], saved["optimizer"], 3), path)
    assert list(relight.open(path).components) == ["model", "optimizer", "extra"]


def test_state_dict_with_added_keys_is_the_model(path):
    weights = trained()["model"].state_dict()
    torch.save(weights | {"epoch": 3, "loss": torch.tensor(0.5)}, path)
    assert relight.open(path).epoch == 3
    assert_same(relight.open(path).read("model"), weights)


def test_ambiguous_parts_keep_their_keys(path):
    teacher, student, live = (trained(seed)["model"] for seed in range(3))
    torch.save({"teacher_model": teacher.state_dict(), "student_model": student.state_dict()}, path)
    with pytest.raises(relight.StateMismatchError, match=r"(?s)student_model.*rename|rename.*student_model"):
        relight.restore({"model": live}, path)
    relight.restore({"model": live}, path, rename={"model": "student_model"})
    assert_same(live.state_dict(), student.state_dict())


@pytest.mark.parametrize(
    ("stored", "bare"),
    [
        (["module._orig_mod.a.w", "module._orig_mod.b"], ["a.w", "b"]),
        (["_orig_mod.module.a._checkpoint_wrapped_module.w"], ["a.w"]),
        (["module.w", "head.w"], ["module.w", "head.w"]),
        (["module_list.0.w"], ["module_list.0.w"]),
        (["module"], ["module"]),
    ],
)
def test_only_wrappers_lose_their_prefix(path, stored, bare):
    torch.save({name: torch.ones(1) for name in stored}, path)
    assert list(relight.open(path).read("model")) == bare
    assert list(relight.load(path)) == stored


def test_optimizer_state_of_other_shapes_is_refused(path):
    torch.save(states(trained()), path)
    live = trained(seed=1, steps=0)
    live["optimizer"] = torch.optim.Adam(reversed(list(live["model"].parameters())))
    with pytest.raises(relight.StateMismatchError, match="optimizer"):
        relight.restore({name: live[name] for name in ("model", "optimizer")}, path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused_by_name(path):
    torch.jit.save(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), path)
    with pytest.raises(relight.UnsupportedFormatError, match="TorchScript"):
        relight.open(path)
