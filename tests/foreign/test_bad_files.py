"""A file that is damaged, mistaken or beyond the limits gets an error that says so."""

import gzip
import json
import pickle
import struct
import zipfile

import pytest
import safetensors.torch
import torch
from support.folders import flip_bit
from support.foreign import assert_same, read_everything, rezip, save_dcp, states, trained, with_pickle
from support.syscalls import count_reads

import relight
from relight._base.boxes import Box
from relight._foreign.detection import open_foreign
from relight._foreign.files import checked_file
from relight._source import source
from relight._storage import locate

WRITERS = {
    "zip": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}
LARGE = torch.arange(3_000_000, dtype=torch.float32)  # several reads


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a disk."""
    return count_reads(monkeypatch)


def flip(path, values):
    flip_bit(path, path.read_bytes().index(values.numpy().tobytes()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (gzip.compress(b"weights" * 9), "compressed"),
        (pickle.dumps(list(range(50))), "pickle that torch.save didn't write"),
        (b"just some notes about the run", "not a checkpoint"),
    ],
    ids=["lfs", "html", "gzip", "pickle", "text"],
)
def test_mistaken_file_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(relight.UnsupportedFormatError, match=message):
            relight.open(path)


def test_folder_of_checkpoints_lists_them(tmp_path):
    for missing in (tmp_path, tmp_path / "nothing.pt"):
        with pytest.raises(relight.CheckpointNotFoundError):
            relight.open(missing)
    for name in ("a.pt", "b.pt"):
        torch.save({}, tmp_path / name)
    with pytest.raises(relight.UnsupportedFormatError, match=r"a\.pt, b\.pt"):
        relight.open(tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
def test_file_cut_anywhere_is_corrupt(path, writer):
    path = path.with_suffix(f".{writer}")  # Only its name tells the first byte of a safetensors file from text.
    WRITERS[writer]({"w": torch.arange(9.0), "b": torch.ones(2)}, path)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(relight.CorruptCheckpointError, match=r"cut short|empty"):
            relight.open(path)


@pytest.mark.parametrize("writer", WRITERS)
def test_file_that_changes_after_opening_is_noticed(path, writer):
    WRITERS[writer]({"w": torch.arange(9.0)}, path)
    checkpoint = relight.open(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(relight.CorruptCheckpointError):
        checkpoint.read("model")
    path.unlink()
    with pytest.raises(relight.CheckpointNotFoundError):
        checkpoint.read("model")


@pytest.mark.parametrize("where", [0, 1_500_000, 2_999_990])
def test_flipped_bit_fails_every_view_of_its_storage_and_no_other(path, where):
    torch.save({"whole": [LARGE], "view": [LARGE[7:9]], "other": [torch.ones(3)]}, path)
    flip(path, LARGE[where : where + 8])
    checkpoint = relight.open(path)
    for name in ("whole", "view"):
        with pytest.raises(relight.CorruptCheckpointError, match="checksum"):
            checkpoint.read(name)
    assert_same(checkpoint.read("other"), [torch.ones(3)])
    with pytest.raises(relight.CorruptCheckpointError):
        checkpoint.verify()


def test_wrong_crc_of_a_deflated_record_is_noticed(path):
    torch.save({"w": LARGE[:2]}, path)
    rezip(path, compression=zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path) as archive:
        crc = next(record.CRC for record in archive.infolist() if record.filename.endswith("data/0"))
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", crc), struct.pack("<I", crc ^ 1)))
    with pytest.raises(relight.CorruptCheckpointError, match="checksum"):
        relight.load(path)


def test_streaming_reads_a_tensor_once(path, reads, monkeypatch):
    torch.save({"w": LARGE, "after": LARGE + 1}, path)
    monkeypatch.setattr(source, "SLAB", 1_000_000)
    opened = open_foreign(locate(path))
    slabs = [values for _, values in opened.stream(opened.tree("model")["w"])]
    opened.finish()
    assert torch.equal(torch.cat(slabs), LARGE)
    assert sum(reads) < 1.05 * LARGE.nbytes


@pytest.mark.parametrize("write", [*WRITERS.values(), save_dcp], ids=[*WRITERS, "dcp"])
def test_many_small_tensors_take_few_reads(path, write, reads):
    write({f"w{index}": torch.ones(3) for index in range(400)}, path)
    assert len(relight.load(path)) == 400
    assert len(reads) < 20


def test_damaged_dcp_folder_is_corrupt(path):
    saved = states(trained())
    save_dcp(saved, path)
    data = path / "__0_0.distcp"
    flip(data, saved["model"]["0.weight"])
    checkpoint = relight.open(path)
    assert_same(checkpoint.read("optimizer"), saved["optimizer"])
    for action in (checkpoint.verify, lambda: checkpoint.read("model")):
        with pytest.raises(relight.CorruptCheckpointError, match="checksum"):
            action()
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(relight.CorruptCheckpointError, match="cut short"):
        relight.open(path)
    (path / ".metadata").unlink()
    with pytest.raises(relight.CorruptCheckpointError, match=r"no \.metadata"):
        relight.open(path)


@pytest.mark.parametrize("absolute", [True, False])
def test_index_never_leads_outside_its_folder(tmp_path, absolute):
    def outside(name):
        return str(tmp_path / name) if absolute else f"../{name}"

    save_dcp({"w": torch.ones(2)}, tmp_path / "dcp")
    (tmp_path / "dcp/__0_0.distcp").rename(tmp_path / "data")
    metadata = pickle.loads((tmp_path / "dcp/.metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = outside("data")
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(metadata))
    safetensors.torch.save_file({"w": torch.ones(2)}, tmp_path / "shard")
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": outside("shard")}}))
    for name in ("dcp", "hub"):
        with pytest.raises(relight.CorruptCheckpointError, match="not a file in that folder"):
            relight.load(tmp_path / name)


def tensor(size, stride, offset=0, count=4):
    def pushed(value):
        return pickle.dumps(value, 2)[2:-1]

    storage = b"(" + pushed("storage") + b"ctorch\nFloatStorage\n" + pushed("0") + pushed("cpu") + pushed(count) + b"tQ"
    return (
        b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + pushed(offset) + pushed(size) + pushed(stride) + b"\x89}tR."
    )


DOUBLING = b")" + b"2\x86" * 80  # each tuple holds the one before it twice
EXCESSES = {
    "stride 0": tensor((10**6, 10**6), (0, 0)),
    "beyond the storage": tensor((5,), (1,)),
    "negative offset": tensor((2,), (1,), offset=-1),
    "negative stride": tensor((2,), (-1,), offset=1),
    "storage beyond the record": tensor((10**9,), (1,), count=10**9),
    "empty but huge": tensor((0, 2**57, 2**57), (1, 1, 1)),
    "length": b"\x8e" + struct.pack("<Q", 2**60) + b".",
    "doubling": DOUBLING + b".",
    "doubling key": b"}" + DOUBLING + b"Ns.",
    "doubling member": b"c__builtin__\nset\n]" + DOUBLING + b"a\x85R.",
    "deep key": b"})" + b"\x85" * 200_000 + b"Ns.",
    "deep list": b"]" * 100_000 + b"a" * 99_999 + b".",
    "repeated text": b"(V" + b"x" * 100_000 + b"\n" + b"2" * 100_000 + b"l.",
    "copies": b"c_codecs\nencode\nq\0(V" + b"x" * 100_000 + b"\nVlatin1\ntq\1(" + b"h\0h\1R" * 100_000 + b"l.",
}


@pytest.mark.parametrize("name", EXCESSES)
def test_pickle_beyond_the_limits_is_refused(path, name):
    with pytest.raises(relight.CheckpointError):
        read_everything(with_pickle(path, EXCESSES[name]))


def test_pickle_within_the_limits_loads(path):
    assert torch.equal(relight.load(with_pickle(path, tensor((9, 4), (0, 1)))), torch.ones(9, 4))
    assert relight.load(with_pickle(path, b"Nr\xff\xff\xff\x7f.")) is None  # a huge memo index costs nothing
    assert relight.load(with_pickle(path, b"c__builtin__\nbytes\nL99999999999\n\x85R.")).name == "builtins.bytes"


def test_module_that_contains_itself_is_refused(path):
    module = torch.nn.Module()
    module.a = module.b = module
    torch.save(module, path)
    with pytest.raises(relight.CorruptCheckpointError, match="contains itself"):
        relight.open(path).read("model")


def test_damage_is_found_when_one_thread_plans_while_another_reads(path, monkeypatch):
    """An export fills on several threads. One may plan its read just as another sorts what is to be checked."""
    torch.save({"first": torch.ones(4), "second": LARGE[:50_000].clone()}, path)
    flip(path, LARGE[40_000:40_004])
    opened = open_foreign(locate(path))
    first, second = opened.tree("model").values()

    def sorted_meanwhile(members, key):
        second.pieces(Box.whole(second.shape))
        return sorted(members, key=key)

    with monkeypatch.context() as patch:
        patch.setattr(checked_file, "sorted", sorted_meanwhile, raising=False)
        list(opened.stream(first))
    with pytest.raises(relight.CorruptCheckpointError, match="checksum"):
        list(opened.stream(second))
        opened.finish()
