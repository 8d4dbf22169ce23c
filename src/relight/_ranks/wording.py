"""The sentences with which errors name ranks, and say what became of them."""

from collections.abc import Sequence

from relight._base.text import shorten

EVERY_RANK_MUST_CALL = "Every rank must make this call; to act on one process alone, pass collective=False."
_LONGEST_TEXT = 100_000  # characters


def name_ranks(ranks: Sequence[int]) -> str:
    """Lists ranks for a message, as in "rank 1, rank 3". A long list is cut short."""
    return shorten((f"rank {rank}" for rank in ranks), limit=16)


def describe_absence(ranks: Sequence[int], purpose: str, timeout: float) -> str:
    """Returns the message for ranks that sent nothing in `timeout` seconds."""
    return (
        f"Could not {purpose}: no word from {name_ranks(ranks)} in {timeout:g} s. A rank that is silent has died, is "
        f"out of step by more than timeout= allows, or never came. {EVERY_RANK_MUST_CALL}"
    )


def describe_failure(rank: int, error: BaseException) -> str:
    """Returns the clause that tells the other ranks of this rank's error. It follows the word "because"."""
    return f"rank {rank} failed with {type(error).__name__}: {sendable_text(error)}"


def sendable_text(error: BaseException) -> str:
    """Returns an error's message without lone surrogates, which a file name may hold and MessagePack refuses.

    A message that quotes a huge value is cut short, so that it fits in one request to the store.
    """
    return str(error)[:_LONGEST_TEXT].encode(errors="replace").decode()
