"""Saves of the real DeepSpeed, which tests/interop/train_with_deepspeed.py made. DeepSpeed isn't installed here."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.commands import relight_says
from support.foreign import assert_same, rezip
from support.zero_model import SAVED_AT, Network, new_run, run_of, values_of

import relight

SAVES = Path(__file__).parent / "deepspeed-saves"
CASES = sorted(path.name for path in SAVES.iterdir())
TAG = f"global_step{SAVED_AT}"


def expected(case):
    return torch.load(SAVES / case / "expected.pt")


def copy_of(case, tmp_path):
    """Returns the tag folder of a copy that a test may change."""
    return Path(shutil.copytree(SAVES / case, tmp_path / "run")) / TAG


def edit(path, change):
    """Rewrites a model file, which unlike the optimizer's names none of DeepSpeed's classes."""
    stored = torch.load(path)
    change(stored)
    torch.save(stored, path)


@pytest.mark.parametrize("case", CASES)
def test_a_plain_run_gets_the_master_weights_the_moments_and_the_rest(case):
    run = new_run(seed=1)
    state = run | {"seen": 0}
    restored = relight.restore(state, SAVES / case)
    assert_same(values_of(run), expected(case))
    assert (restored.step, state["seen"], run["scheduler"].last_epoch) == (SAVED_AT, 42, SAVED_AT)
    assert [group["weight_decay"] for group in run["optimizer"].param_groups] == [0.01, 0.0]
    counted = int(run["optimizer"].state[run["model"].gain]["step"])  # Stage 0 takes one more to set itself up.
    assert counted == SAVED_AT + case.startswith("0-bf16")
    run["model"](SAVED_AT).backward()
    run["optimizer"].step()
    assert {int(entry["step"]) for entry in run["optimizer"].state.values()} == {counted + 1}


@pytest.mark.parametrize("case", sorted(set(CASES) - {"0-fp32-2"}))
def test_the_optimizer_is_keyed_by_parameter_name(case):
    checkpoint = relight.open(SAVES / case / TAG)
    assert (checkpoint.format, checkpoint.config["zero_optimization"]["stage"]) == ("deepspeed", int(case[0]))
    moments = {f"exp_avg/{name}": entry["exp_avg"] for name, entry in checkpoint.read("optimizer")["state"].items()}
    assert_same(moments, {key: value for key, value in expected(case).items() if key.startswith("exp_avg/")})
    model = relight.load(checkpoint)["model"]
    assert model["output.weight"] is model["tokens.weight"]
    checkpoint.verify()


def test_a_changing_loss_scale_is_kept():
    assert relight.open(SAVES / "2-fp16-2").read("loss_scaler")["cur_scale"] == 16


def test_fsdp2_restores_on_another_number_of_ranks(ranks):
    def job():
        from torch.distributed.fsdp import fully_shard

        for case in CASES:
            run = run_of(fully_shard(Network()))
            relight.restore(run, SAVES / case)
            assert_same(values_of(run), expected(case))

    ranks.run(3, job)


@pytest.mark.filterwarnings("ignore::relight.CheckpointWarning")
@pytest.mark.parametrize("case", ["2-bf16-2-shuffled", "3-bf16-3"])
@pytest.mark.parametrize("to", ["relight", "torch", "dcp", "accelerate", "lightning"])
def test_a_conversion_holds_the_same_run(tmp_path, case, to):
    relight.convert(SAVES / case, tmp_path / "out", to=to, epoch=0)
    run = new_run(seed=1)
    relight.restore(run, tmp_path / "out")
    assert_same(values_of(run), expected(case))


def test_16_bit_weights_are_widened_from_any_offset(tmp_path):
    folder = copy_of("2-bf16-2-shuffled", tmp_path)
    weights = torch.randn(3, 1_000_003).bfloat16()  # They span several reads, and the view isn't contiguous.
    edit(folder / "mp_rank_00_model_states.pt", lambda stored: stored["module"].update(a=weights.T, bb=weights + 1))
    for _ in range(2):
        model = relight.open(folder).read("model")
        assert_same([model["a"], model["bb"]], [weights.T.float(), (weights + 1).float()])
        rezip(folder / "mp_rank_00_model_states.pt")


@pytest.mark.parametrize("case", ["0-fp32-2", "1-fp32-2", "3-bf16-3"])
def test_any_missing_file_is_an_error(tmp_path, case):
    folder = copy_of(case, tmp_path)
    files = sorted(folder.iterdir())
    for file in files:
        file.rename(tmp_path / "aside")
        with pytest.raises(relight.CheckpointError, match=f"missing.*{file.name}" if len(files) > 1 else "checkpoint"):
            relight.open(folder.parent)
        (tmp_path / "aside").rename(file)


def test_a_changed_byte_of_any_rank_is_noticed(tmp_path):
    folder = copy_of("3-fp32-2-subgroups", tmp_path)
    file = folder / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    value = expected("3-fp32-2-subgroups")["model/tokens.weight"][-1, -2:].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(value, bytes(8)))
    with pytest.raises(relight.CorruptCheckpointError, match="checksum"):
        relight.restore({"model": Network()}, folder)
    assert file.name in relight_says("verify", folder.parent, code=1).replace("\n", "").replace(" ", "")


def test_a_lone_file_of_placeholders_is_refused():
    with pytest.raises(relight.UnsupportedFormatError, match=r"placeholders.*folder"):
        relight.open(SAVES / "3-bf16-3" / TAG / "zero_pp_rank_1_mp_rank_00_model_states.pt")


def test_a_lone_model_file_of_stage_2_gives_its_own_weights():
    model = relight.open(SAVES / "2-bf16-2-shuffled" / TAG / "mp_rank_00_model_states.pt").read("model")
    assert_same(model["gain"], expected("2-bf16-2-shuffled")["model/gain"].bfloat16())


def test_a_placeholder_without_values_is_missing_and_not_empty(tmp_path):
    folder = copy_of("3-bf16-3", tmp_path)
    for file in folder.glob("*model_states.pt"):
        edit(file, lambda stored: stored.update(frozen_param_shapes=None, frozen_param_fragments=None))
    with pytest.raises(relight.StateMismatchError, match=r"fixed.weight +not in the checkpoint"):
        relight.restore({"model": Network()}, folder)
    with pytest.warns(relight.CheckpointWarning, match="no values.*fixed.weight"):
        relight.convert(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "settings", "layout"),
    [
        ("mp_rank_01_model_states.pt", {}, "tensor parallelism"),
        ("notes.txt", {"mp_world_size": 2}, "tensor parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", {}, "expert parallelism"),
        ("notes.txt", {"num_experts": [4]}, "expert parallelism"),
        ("layer_01-model_00-model_states.pt", {}, "pipeline parallelism"),
    ],
)
def test_a_layout_that_cannot_be_placed_is_refused(tmp_path, name, settings, layout):
    folder = copy_of("1-fp32-2", tmp_path)
    edit(folder / "mp_rank_00_model_states.pt", lambda stored: stored.update(settings))
    (folder / name).touch()
    with pytest.raises(relight.UnsupportedFormatError, match=layout):
        relight.open(folder.parent)


@pytest.mark.parametrize("case", ["1-fp32-2", "3-fp32-2-subgroups"])
def test_shapes_that_do_not_fill_the_vectors_are_damage(tmp_path, case):
    def shrink(stored):
        stored["param_shapes"][0]["tokens.weight"] = torch.Size([7, 5])

    folder = copy_of(case, tmp_path)
    edit(min(folder.glob("*model_states.pt")), shrink)
    with pytest.raises(relight.CorruptCheckpointError, match="values for"):
        relight.open(folder)


def test_stage_0_reports_masters_that_round_to_no_weight(tmp_path):
    folder = copy_of("0-bf16-2", tmp_path)
    edit(folder / "mp_rank_00_model_states.pt", lambda stored: stored["module"]["gain"].add_(1))
    with pytest.warns(relight.CheckpointWarning, match="16-bit ones"):
        relight.convert(folder, tmp_path / "out")
    assert relight.load(tmp_path / "out")["model"]["gain"].dtype == torch.bfloat16


def test_stage_0_reports_weights_that_it_cannot_tell_apart(tmp_path):
    def make_alike(stored):
        stored["module"]["fixed.bias"].copy_(stored["module"]["first.bias"])

    folder = copy_of("0-bf16-2", tmp_path)
    edit(folder / "mp_rank_00_model_states.pt", make_alike)
    with pytest.warns(relight.CheckpointWarning, match="model's order: fixed.bias, first.bias"):
        relight.convert(folder, tmp_path / "out")


@pytest.mark.parametrize("marker", ["trainer_state.json", "random_states_0.pkl"])
def test_a_save_inside_a_trainers_or_accelerates_folder_is_read(tmp_path, marker):
    folder = copy_of("3-bf16-3", tmp_path).parent
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": SAVED_AT}))
    if marker == "random_states_0.pkl":
        (folder / "trainer_state.json").unlink()
        torch.save({"torch_manual_seed": torch.get_rng_state()}, folder / marker)
    run = new_run(seed=1)
    assert relight.restore(run, folder).step == SAVED_AT
    assert_same(values_of(run), expected("3-bf16-3"))


def test_a_trainers_own_weights_open_with_or_without_deepspeeds_files(tmp_path):
    folder = copy_of("3-bf16-3", tmp_path).parent
    (folder / "trainer_state.json").write_text("{}")
    safetensors.torch.save_file({"gain": torch.ones(1)}, folder / "model.safetensors")
    assert "optimizer" in relight.open(folder).components
    shutil.rmtree(folder / TAG)
    assert_same(relight.open(folder).read("model"), {"gain": torch.ones(1)})


def test_the_shared_samples_give_their_true_values(shared):
    truths = sorted((shared / "samples" / "deepspeed").glob("zero[123]*.expected.safetensors"))
    assert truths
    for path in truths:
        loaded = relight.load(path.with_name(path.name.partition(".")[0]))
        for key, wanted in safetensors.torch.load_file(path).items():
            kind, name = key.split("/")
            found = loaded["model"][name] if kind in ("weight", "buffer") else loaded["optimizer"]["state"][name][kind]
            assert_same(found, wanted)
