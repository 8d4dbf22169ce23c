"""The JSON files of a checkpoint, and the names of all its files. docs/format.md is this module in prose."""

import codecs
import re
import secrets
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from relight._base.boxes import Box
from relight._base.checksums import BLOCK_SIZE, digest
from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._source.metadata import Origin

T = TypeVar("T")

VERSION = 1
COMPRESSION = "compression"
FEATURES = frozenset({COMPRESSION})

ROOT = "checkpoint.json"
MAX_ROOT_SIZE = 64 << 20
MAX_INDEX_SIZE = 2 << 30
MAX_WORLD_SIZE = 1 << 20
# A superseded writer may still publish what it was writing. To stay newer, its successor skips so many numbers.
SEQUENCE_GAP = 1 << 20

_ATTEMPT = "[0-9a-f]{12}"
_DATA_FILE = rf"[A-Za-z0-9_]+-({_ATTEMPT})-\d+-\d+\.(?:safetensors|compressed)"
_OUR_FILE = re.compile(
    rf"{_DATA_FILE}|index-({_ATTEMPT})-(?:\d+|layout)\.json|replaced-({_ATTEMPT})\.json|probe-({_ATTEMPT})-\d+"
    rf"|plain-({_ATTEMPT})\.json|peer-({_ATTEMPT})-\d+\.json"
)
_ATTEMPT_GLOB = "[0-9a-f]" * 12
# The data files, the indexes and the list of plain files, for tools that take shell patterns.
ATTEMPT_FILE_GLOBS = (
    f"*-{_ATTEMPT_GLOB}-*.safetensors",
    f"*-{_ATTEMPT_GLOB}-*.compressed",
    f"index-{_ATTEMPT_GLOB}-*.json",
    f"plain-{_ATTEMPT_GLOB}.json",
)
_WRITERS_FILE = re.compile(rf"[A-Za-z0-9_]+-{_ATTEMPT}-(\d+)(?:\.json|-\d+\.(?:safetensors|compressed))")
_NODE_FOLDER = re.compile(r"node-\d+")
_BESIDE_WHOLE = "-partial"
_STEP_FOLDER = re.compile(rf"step-(\d{{8,}})(?:{_BESIDE_WHOLE})?|checkpoint-(\d{{1,30}})")

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
# Whose index holds a component's tree: one rank's for all, each rank's own, or as listed (null where a rank had none).
Holders = int | Literal["own"] | list[int | None]


class Reference(Struct, frozen=True, array_like=True):
    """How the root vouches for an index."""

    size: Annotated[int, Meta(ge=0, le=MAX_INDEX_SIZE)]
    digest: str


class Root(Struct, frozen=True, kw_only=True):
    """`checkpoint.json`. It vouches for every index, and a checkpoint exists exactly when its root does."""

    format: str = "relight"
    version: int = VERSION
    features: tuple[str, ...] = ()
    attempt: Annotated[str, Meta(pattern=rf"\A{_ATTEMPT}\Z")]
    sequence: Count  # commit order within a run
    time: float
    step: int | None
    epoch: int | None
    partial: bool = False
    metrics: dict[str, int | float | str] = {}  # the strings are "nan", "inf" and "-inf"
    size: Count = 0  # of all the other files
    world_size: Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)] = 1
    components: dict[str, Holders] = {}
    indexes: dict[int, Reference] = {}
    layout: Reference | None = None
    set_aside: tuple[str, ...] = ()  # attempts that were corrupt or rolled back: neither ranked nor pruned
    config: Raw = Raw(b"null")
    history: list[dict[str, Any]] = []
    origin: Origin | None = None  # if it was converted from another tool's
    start: str = ""  # This and the next are the run's `Lineage`, along with `set_aside`.
    ancestors: dict[str, Count] = {}
    revision: Count = 0  # how often this root has been rewritten, as for new metrics
    non_finite: tuple[str, ...] = ()  # some of the parameters that hold NaN or infinity
    # With several nodes, what `components` would be in a shared folder. It tells which nodes have the same tree.
    alike: dict[str, Holders] = {}

    @property
    def spans_nodes(self) -> bool:
        """Whether other nodes wrote parts of this checkpoint, under roots of their own."""
        return len(self.indexes) < self.world_size


class PeerCopy(Struct, frozen=True):
    """What a node writes down about its copy of a part from another node."""

    files: frozenset[str]  # the data files that it has copied. It holds the tensors of the others itself.
    root: str  # the other node's root


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """Where a tensor, or one box of it, starts in a data file."""

    tensor: str
    position: Count
    box: Box | None = None  # None for the whole tensor


class Frame(Struct, frozen=True, array_like=True):
    """Where a block of a compressed file is, and how it was split into planes."""

    position: Count
    size: Annotated[int, Meta(ge=0, le=BLOCK_SIZE)]
    planes: str
    digest: bytes  # of the stored bytes


class File(Struct, frozen=True, omit_defaults=True):
    """What an index says about one data file."""

    name: Annotated[str, Meta(pattern=rf"\A{_DATA_FILE}\Z")]
    size: Count  # before any compression
    digests: bytes  # one for each block
    chunks: Raw  # list[Chunk], which is encoded once for many saves
    frames: list[Frame] | None = None

    @property
    def stored_size(self) -> int:
        """The size of the file as it is stored, so after any compression."""
        if self.frames is None:
            return self.size
        return sum(frame.size for frame in self.frames)


class Index(Struct, frozen=True):
    """What one rank wrote: the trees of the components that it is the holder of, and its data files."""

    trees: dict[str, Raw]
    files: list[File]


class Share(Struct, frozen=True, array_like=True):
    """A box, and the ranks that held it. Ranks of one family were known to hold parts of the same tensor."""

    box: Box | None
    ranks: list[int]
    families: list[int]


class Layout(Struct, frozen=True):
    """Who wrote what, in a checkpoint of several ranks. Tensors that are split alike share a split."""

    splits: list[list[Share]]
    tensors: dict[str, tuple[Count, Count]]  # its split, and which of a box's holders has the turn to write
    differing: frozenset[str] = frozenset()  # each family wrote its own copy of these


def block_count(size: int) -> int:
    """How many blocks, each with a digest of its own, a file of `size` bytes has."""
    return -(-size // BLOCK_SIZE)


def new_attempt() -> str:
    """A random name for one try at a save. It is in the name of every file that the try writes."""
    return secrets.token_hex(6)


def step_folder(step: int, beside_whole: bool = False, extra_zeros: int = 0) -> str:
    """The name of a step's folder, or of the one for a partial checkpoint of a step that has a whole one.

    `extra_zeros` gives the same step another name, for when its usual folder mustn't be written.
    """
    return f"step-{'0' * extra_zeros}{step:08d}{_BESIDE_WHOLE if beside_whole else ''}"


def trainer_folder(step: int, extra_zeros: int = 0) -> str:
    """The name that Hugging Face's Trainer gives a step's folder. A checkpoint with plain files goes there."""
    return f"checkpoint-{'0' * extra_zeros}{step}"


def is_trainer_folder(folder_name: str) -> bool:
    """Other tools use such names too, so the name alone doesn't make a folder part of a run."""
    return folder_name.startswith("checkpoint-") and step_of(folder_name) is not None


def is_beside_whole(folder_name: str) -> bool:
    return folder_name.endswith(_BESIDE_WHOLE)


def step_of(folder_name: str) -> int | None:
    """The step that a folder is named for, or None if it isn't a step folder."""
    match = _STEP_FOLDER.fullmatch(folder_name)
    return int(match[1] or match[2]) if match else None


def index_name(attempt: str, writer: int | None) -> str:
    """The name of a rank's index, or for None that of the layout."""
    return f"index-{attempt}-{'layout' if writer is None else writer}.json"


def data_name(component: str, attempt: str, writer: int, number: int, compressed: bool) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]", "_", component)[:80] or "_"
    return f"{stem}-{attempt}-{writer}-{number}.{'compressed' if compressed else 'safetensors'}"


def replaced_name(attempt: str) -> str:
    """The name under which a node keeps a root that it has replaced, until every node has replaced its own."""
    return f"replaced-{attempt}.json"


def plain_list_name(attempt: str) -> str:
    """The name of the list of an attempt's plain files, which lie beside its checkpoint for other tools to read."""
    return f"plain-{attempt}.json"


def is_plain_list(file_name: str) -> bool:
    return file_name == plain_list_name(attempt_of(file_name) or "?")


def peer_name(attempt: str, writer: int) -> str:
    """The name of the `PeerCopy` of a rank's part."""
    return f"peer-{attempt}-{writer}.json"


def peer_of(file_name: str) -> int | None:
    """The rank whose part a `PeerCopy` of that name describes, or None if the file is anything else."""
    if file_name.startswith("peer-") and file_name.endswith(".json"):
        return writer_of(file_name)
    return None


def writer_of(file_name: str) -> int | None:
    """The rank whose part a file belongs to, if it belongs to one."""
    match = _WRITERS_FILE.fullmatch(file_name)
    return int(match[1]) if match else None


def node_folder(leader: int) -> str:
    """The name of a node's folder in a mirror."""
    return f"node-{leader}"


def is_node_folder(folder_name: str) -> bool:
    return _NODE_FOLDER.fullmatch(folder_name) is not None


def probe_name(attempt: str, rank: int) -> str:
    """An empty file by which ranks learn whether they share a folder. One that a kill leaves behind is debris."""
    return f"probe-{attempt}-{rank}"


def is_probe(file_name: str) -> bool:
    return file_name.startswith("probe-") and attempt_of(file_name) is not None


def attempt_of(file_name: str) -> str | None:
    """The attempt that wrote a file, or None if it isn't ours."""
    match = _OUR_FILE.fullmatch(file_name)
    if match is None:
        return None
    return next(filter(None, match.groups()))


def reference(data: bytes) -> Reference:
    return Reference(len(data), digest(data).hex())


def corrupt(path: str, problem: str) -> CorruptCheckpointError:
    """The error for a damaged file. `problem` completes a sentence that starts with its path."""
    return CorruptCheckpointError(f"{path} {problem}. Use an earlier checkpoint, or another copy of this one.")


def parse(data: bytes | Raw, shape: type[T], path: str) -> T:
    """Decodes JSON as `shape`. Anything that doesn't fit is damage to the file at `path`."""
    try:
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise corrupt(path, f"is malformed ({error})") from None


def _seal(body: bytes) -> bytes:
    """Ends an unclosed JSON object with a field that holds the hash of every byte before it."""
    return body + b',\n  "checksum": "' + digest(body).hex().encode() + b'"\n}\n'


_SEAL_SIZE = len(_seal(b""))


def _is_sealed(data: bytes) -> bool:
    return _seal(data[:-_SEAL_SIZE]) == data


def encode_root(root: Root) -> bytes:
    """The sealed JSON of a root, with one field on each line so that people can read it."""
    fields = (
        b'  "%s": %s' % (name.encode(), msgspec.json.encode(getattr(root, name))) for name in Root.__struct_fields__
    )
    return _seal(b"{\n" + b",\n".join(fields))


class _Preamble(Struct):
    """What every version's root will have."""

    format: str
    version: int
    features: tuple[str, ...] = ()


def decode_root(data: bytes, path: str) -> Root:
    """Checks and decodes a root. It tells a damaged one from one that a later release wrote."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise CorruptCheckpointError(f"{path} has been saved again as UTF-16 by an editor. Save it as UTF-8.")
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")  # as editors and git may save it
    preamble = parse(data, _Preamble, path)
    # A later version may be sealed in another way, so the version is looked at before the seal.
    is_newer = preamble.format == "relight" and preamble.version > VERSION
    if is_newer and not _is_flipped_version(data, preamble.version):
        raise UnsupportedFormatError(
            f"{path} has format version {preamble.version}, and this relight reads up to {VERSION}. Upgrade relight."
        )
    if not _is_sealed(data):
        raise corrupt(path, f"fails its checksum{_signs_of_editing(data)}")
    if unknown := sorted(set(preamble.features) - FEATURES):
        raise UnsupportedFormatError(f"{path} needs features that this relight lacks: {unknown}. Upgrade relight.")
    root = parse(data, Root, path)
    if not _is_consistent(root):
        raise corrupt(path, "contradicts itself")
    return root


def _signs_of_editing(data: bytes) -> str:
    """Names the cause, if a root that fails its checksum looks as an editor or a formatter would have left it."""
    if _is_sealed(data.strip() + b"\n"):
        return ", because white space around its text has changed. It must end with exactly one newline"
    fields = data.splitlines()[1:-1]
    if not fields or not all(line.startswith(b'  "') for line in fields):
        return ", and seems to have been reformatted by an editor"
    return ""


def _is_flipped_version(data: bytes, version: int) -> bool:
    """Whether this is a root of today's version, in whose version number one bit has flipped."""
    if (version ^ VERSION).bit_count() != 1:
        return False
    return _is_sealed(data.replace(b'"version": %d' % version, b'"version": %d' % VERSION, 1))


def _is_consistent(root: Root) -> bool:
    holder_lists = [each for each in (*root.components.values(), *root.alike.values()) if isinstance(each, list)]
    spelled_metrics = [value for value in root.metrics.values() if isinstance(value, str)]
    return (
        all(len(holders) == root.world_size for holders in holder_lists)
        and all(value in ("nan", "inf", "-inf") for value in spelled_metrics)
        and len(root.indexes) > 0
        and all(0 <= rank < root.world_size for rank in root.indexes)
    )
