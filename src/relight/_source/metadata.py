"""What a checkpoint of any format says about itself. Listing a run imports this, so it needs no torch."""

from msgspec import Struct

# Components that every save adds. They aren't among `Checkpoint.components`.
GENERATORS = "__generators__"
GRADIENTS = "__gradients__"


class Origin(Struct, frozen=True, omit_defaults=True):
    """How another tool had laid a checkpoint out, so that converting it back gives what that tool expects."""

    format: str
    keys: dict[str, list[str | int]] = {}  # that led to each component, where they were the user's own
    spellings: dict[str, list[str]] = {}  # a component's keys in order, where wrappers' names were removed from them
    is_sequence: bool = False  # the components were the items of a list
