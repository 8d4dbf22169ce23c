"""What a checkpoint of any format says about itself. Listing a run imports this, so it needs no torch."""

from msgspec import Struct

# Components that every save adds. They aren't among `Checkpoint.components`.
GENERATORS = "__generators__"
GRADIENTS = "__gradients__"
# The tree of the side files. Only indexes name it, so a reader that knows nothing of side files sees none.
FILES = "__files__"


class Origin(Struct, frozen=True, omit_defaults=True):
    """How another tool had laid a checkpoint out, so that converting it back gives what that tool expects.

    It is stored in a checkpoint's root, so the names of its fields are part of the format.

    Attributes:
        format: The name of the other tool's format.
        keys: For each component, the keys that led to it in the other tool's tree, where the user chose them.
        spellings: For each component whose keys lost a wrapper's prefix, the original keys in order.
        is_sequence: Whether the components were the items of a list.
    """

    format: str
    keys: dict[str, list[str | int]] = {}
    spellings: dict[str, list[str]] = {}
    is_sequence: bool = False
