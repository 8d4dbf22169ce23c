"""Which checkpoints belong to a run's line of descent, and which it has left behind."""

import msgspec

from relight._native.schema import Root


class Lineage(msgspec.Struct, frozen=True):
    """The past of one start of a run. Every root that the start commits repeats it.

    It says what belongs to the run, and not only what doesn't. So it also answers for checkpoints that the start never
    saw, such as those in a mirror that was away, or one that a superseded writer published late.

    Attributes:
        start: A random name for this start. It is empty for a checkpoint that no `Checkpointer` of this format wrote.
        ancestors: For each earlier start, the sequence number of its last commit that the run goes on from.
        set_aside: Attempts that are left behind, whatever `ancestors` says.
    """

    start: str = ""
    ancestors: dict[str, int] = {}
    set_aside: frozenset[str] = frozenset()

    @classmethod
    def of(cls, root: Root) -> "Lineage":
        return cls(root.start, root.ancestors, frozenset(root.set_aside))

    def excludes(self, attempt: str, start: str, sequence: int) -> bool:
        """Whether the checkpoint that has these marks is set aside."""
        if attempt in self.set_aside:
            return True
        if self.start in ("", start):
            return False
        return sequence > self.ancestors.get(start, 0)

    def excludes_root(self, root: Root) -> bool:
        return self.excludes(root.attempt, root.start, root.sequence)
