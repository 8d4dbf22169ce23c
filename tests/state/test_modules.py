import copy

import pytest
import safetensors.torch
import torch
from support.training import assert_same, assert_same_state, new_state, train, trained_state
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import relight


@pytest.fixture
def move(tmp_path):
    """Saves one model and restores it into another."""

    def move(stored, live, **options):
        relight.save({"model": stored}, tmp_path / "c")
        return relight.restore({"model": live}, tmp_path / "c", **options)

    return move


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(100, 50), "head": nn.Linear(50, 100, bias=False)})
    model.head.weight = model.embed.weight
    return model


def test_the_files_open_in_safetensors_under_the_usual_keys(tmp_path):
    state = trained_state()
    relight.save(state, tmp_path / "c")
    (file,) = (tmp_path / "c").glob("model-*.safetensors")
    assert_same(
        dict(sorted(safetensors.torch.load_file(file).items())), dict(sorted(state["model"].state_dict().items()))
    )


def test_what_load_gives_is_accepted_by_load_state_dict(tmp_path):
    stored, live = trained_state(), new_state(1)
    relight.save(stored, tmp_path / "c")
    for name, state in relight.load(tmp_path / "c").items():
        live[name].load_state_dict(state)
    assert_same_state(live, stored)


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path, move):
    stored, live = tied(), tied()
    move(stored, live)
    assert live.head.weight is live.embed.weight and torch.equal(live.head.weight, stored.head.weight)
    assert next((tmp_path / "c").glob("model-*")).stat().st_size < 1.5 * stored.head.weight.nbytes
    assert list(relight.load(tmp_path / "c")["model"]) == ["embed.weight", "head.weight"]


def test_different_weights_are_not_forced_into_a_tie(move):
    stored = tied()
    stored.head.weight = nn.Parameter(stored.embed.weight.detach().clone())
    assert move(stored, tied()).exact
    stored.head.weight.data += 1
    with pytest.raises(relight.StateMismatchError, match=r"head.weight  tied"):
        move(stored, tied())


def test_one_error_lists_every_difference_and_nothing_changes(move):
    stored = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 9), "old": nn.Linear(1, 1, bias=False)})
    live = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 3), "new": nn.Linear(1, 1, bias=False)})
    live.body.bias.data = live.body.bias.data.half()
    before = copy.deepcopy(live.state_dict())
    with pytest.raises(relight.StateMismatchError) as caught:
        move(stored, live)
    assert [" ".join(line.split()) for line in str(caught.value).splitlines()[1:-1]] == [
        "model/body.bias stored float32, live float16",
        "model/head.weight stored [9, 2], live [3, 2]",
        "model/head.bias stored [9], live [3]",
        "model/new.weight not in the checkpoint",
        "model/old.weight not in the live state",
    ]
    assert_same(live.state_dict(), before)

    restored = move(stored, live, strict=False)
    assert restored.missing == ["model/head.weight", "model/head.bias", "model/new.weight"]
    assert (restored.unexpected, restored.exact) == (["model/old.weight"], False)
    assert torch.equal(live.body.weight, stored.body.weight) and torch.equal(live.body.bias, stored.body.bias.half())
    assert torch.equal(live.head.weight, before["head.weight"])


def test_a_lenient_restore_still_raises_if_nothing_fits(move):
    with pytest.raises(relight.StateMismatchError, match="Nothing at all fits"):
        move(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)), strict=False)


@pytest.mark.parametrize(
    "rename",
    [
        {"net": "model", "net/classifier.": "model/head."},
        {"net/": "model/", "net/classifier": "model/head"},
        lambda path: path.replace("net/", "model/").replace("classifier", "head"),
    ],
)
def test_rename_moves_a_module_and_its_optimizer_state(tmp_path, rename):
    def build(head):
        model = nn.ModuleDict({"body": nn.Linear(2, 2), head: nn.Linear(2, 3)})
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), (net, live) = build("head"), build("classifier")
    model.head(model.body(torch.ones(2))).sum().backward()
    optimizer.step()
    relight.save({"model": model, "optimizer": optimizer}, tmp_path / "c")
    with pytest.raises(relight.StateMismatchError, match=r'rename=\{"net": "model"\}'):
        relight.restore({"net": net}, tmp_path / "c")
    assert relight.restore({"net": net, "optimizer": live}, tmp_path / "c", rename=rename).exact
    assert torch.equal(net.classifier.weight, model.head.weight)
    assert_same(live.state_dict(), optimizer.state_dict())


def test_rename_takes_a_part_of_a_stored_model(move):
    stored, live = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 3)}), nn.Linear(2, 2)
    assert move(stored, live, rename={"model": "model/body."}).exact
    assert_same(live.state_dict(), stored.body.state_dict())


def test_wrappers_at_any_depth_leave_names_alone(tmp_path):
    def build(wrap):
        inner = nn.ModuleDict({"module": wrap[0](nn.Linear(2, 2)), "module_list": nn.ModuleList([nn.BatchNorm1d(2)])})
        model = wrap[1](nn.Sequential(wrap[2](inner)))
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def both(module):
        return torch.compile(checkpoint_wrapper(module))

    plain, wrapped = (
        build([lambda m: m] * 3),
        build([both, lambda m: nn.DataParallel(torch.compile(m)), checkpoint_wrapper]),
    )
    relight.save(wrapped, tmp_path / "c")
    stored = relight.load(tmp_path / "c")
    assert list(stored["model"]) == list(plain["model"].state_dict())
    assert stored["optimizer"]["param_groups"][0]["params"] == [name for name, _ in plain["model"].named_parameters()]
    relight.restore(plain, tmp_path / "c")
    plain["model"][0].module.weight.data += 1
    relight.save(plain, tmp_path / "c")
    relight.restore(wrapped, tmp_path / "c")
    assert_same(list(wrapped["model"].parameters()), list(plain["model"].parameters()))


class Versioned(nn.Module):
    _version = 2

    def __init__(self):
        super().__init__()
        self.scale, self.extra, self.seen = nn.Parameter(torch.zeros(2)), {}, []

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen.append(metadata.get("version"))
        if metadata.get("version") == 1:
            state[prefix + "scale"] = state.pop(prefix + "gain") * 2
            state[prefix + "_extra_state"] = {}
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_extra_state_and_versions_reach_the_module(move):
    stored, live = nn.Sequential(Versioned()), nn.Sequential(Versioned())
    stored[0].extra = {"steps": [1, 2], "mask": torch.ones(3)}
    move(stored, live)
    assert_same(live[0].extra, stored[0].extra)
    assert live[0].seen == [2]


def test_a_module_migrates_an_older_layout(move):
    old, live = nn.Module(), nn.Sequential(Versioned())
    old.gain = nn.Parameter(torch.tensor([1.0, 2.0]))
    assert move(nn.Sequential(old), live).exact
    assert (live[0].scale.tolist(), live[0].seen) == ([2.0, 4.0], [1])
    old.junk = nn.Parameter(torch.ones(1))
    with pytest.raises(relight.StateMismatchError, match=r"Nothing was changed.\n  model/0.junk"):
        move(nn.Sequential(old), live)


def test_state_dict_hooks_run_both_ways(move):
    def swap(state, prefix):
        state[prefix + "weight"], state[prefix + "bias"] = state[prefix + "bias"], state[prefix + "weight"]

    def build():
        model = nn.LayerNorm(3)
        nn.init.normal_(model.weight), nn.init.normal_(model.bias)
        model.register_state_dict_post_hook(lambda module, state, prefix, _: swap(state, prefix))
        model.register_load_state_dict_pre_hook(lambda module, state, prefix, *_: swap(state, prefix))
        return model

    stored, live = build(), build()
    move(stored, live)
    assert_same(list(live.parameters()), list(stored.parameters()))


def test_a_model_built_on_meta_becomes_real_and_reports_what_nothing_filled(tmp_path):
    stored = trained_state()
    relight.save(stored, tmp_path / "c")
    with torch.device("meta"):
        live = new_state()
        live["model"].register_buffer("cache", torch.ones(2), persistent=False)
    weight = live["model"][0].weight
    restored = relight.restore(live, tmp_path / "c", device="cpu", rng=True)
    assert (restored.missing, restored.exact) == (["model/cache"], False)
    assert live["model"][0].weight is weight
    assert_same_state(live, stored)
    losses = train(live, 2)
    relight.restore(stored, tmp_path / "c", rng=True)
    assert train(stored, 2) == losses


def test_a_tie_on_meta_holds(move):
    stored = tied()
    with torch.device("meta"):
        live = tied()
    move(stored, live)
    assert live.head.weight is live.embed.weight and torch.equal(live.head.weight, stored.head.weight)


def test_lazy_modules_are_materialised_in_place(tmp_path):
    def build():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    stored, live = build(), build()
    with relight.Checkpointer(tmp_path, stored) as checkpointer:
        checkpointer.resume()
        train(stored, 2)
        checkpointer.save(2)
    assert relight.restore(live, tmp_path).exact
    assert_same_state(live, stored)
    assert train(live)


def test_a_sparse_buffer_may_change_its_count_of_values(move):
    stored, live = nn.Module(), nn.Module()
    stored.register_buffer("graph", torch.eye(3).to_sparse())
    live.register_buffer("graph", torch.zeros(3, 3).to_sparse())
    move(stored, live)
    assert_same(live.graph, stored.graph)


class Scaled(torch.Tensor):
    """A wrapper subclass, as quantization libraries have."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], {"scale": self.scale}

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Scaled(inner["codes"], context["scale"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        assert function is torch.ops.aten.detach.default
        return Scaled(arguments[0].codes, arguments[0].scale)


def test_a_tensor_subclass_is_stored_through_its_flatten_protocol(move):
    stored, live = nn.Module(), nn.Module()
    stored.weight = nn.Parameter(Scaled(torch.tensor([1, 2], dtype=torch.int8), 0.5), requires_grad=False)
    live.weight = nn.Parameter(Scaled(torch.zeros(2, dtype=torch.int8), 1.0), requires_grad=False)
    move(stored, live)
    assert (type(live.weight), live.weight.codes.tolist(), live.weight.scale) == (Scaled, [1, 2], 0.5)


def test_an_ema_keeps_its_counter_and_its_child_called_module(tmp_path, move):
    model = nn.Linear(2, 2)
    stored, live = torch.optim.swa_utils.AveragedModel(model), torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))
    for _ in range(3):
        stored.update_parameters(model)
    move(stored, live)
    assert live.n_averaged == 3
    assert_same(relight.load(tmp_path / "c")["model"], stored.state_dict())


def test_trainable_leaves_out_frozen_parameters(tmp_path, move):
    stored, live = trained_state()["model"], new_state(1)["model"]
    stored[0].requires_grad_(False), live[0].requires_grad_(False)
    frozen = live[0].weight.clone()
    assert move(relight.trainable(stored), relight.trainable(live)).exact
    assert not any(key.startswith("0.") for key in relight.load(tmp_path / "c")["model"])
    assert_same(live[1:].state_dict(), stored[1:].state_dict())
    assert move(stored, relight.trainable(live)).exact
    assert torch.equal(live[0].weight, frozen)


def test_a_list_of_models_must_have_the_same_length(move):
    stored, live = [nn.Linear(2, 2), nn.Linear(2, 2)], [nn.Linear(2, 2), nn.Linear(2, 2)]
    move(stored, live)
    assert torch.equal(live[1].weight, stored[1].weight)
    for other in (live[:1], [*live, nn.Linear(1, 1)]):
        with pytest.raises(relight.StateMismatchError, match=r"model/[12]  not in the"):
            move(stored, other)


def test_a_restore_invalidates_a_graph_that_used_the_old_values(move):
    live = nn.Linear(2, 2)
    loss = live(torch.ones(2, requires_grad=True)).sum()
    move(nn.Linear(2, 2), live)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_an_error_while_filling_says_that_the_state_is_partly_loaded(move):
    class Fussy:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("needed")

    with pytest.raises(relight.StateMismatchError, match=r"(?s)KeyError.*partly loaded"):
        move(Fussy(), Fussy())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_saved_and_restored_with_its_optimizer(tmp_path):
    def scripted():
        model = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    saved, live = scripted(), scripted()
    saved["model"](torch.randn(4, 2)).square().sum().backward()
    saved["optimizer"].step()
    relight.save(saved, tmp_path)
    relight.restore(live, tmp_path)
    torch.testing.assert_close(live["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(live["optimizer"].state_dict(), saved["optimizer"].state_dict(), rtol=0, atol=0)
