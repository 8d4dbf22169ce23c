"""What saves have cost."""

from typing import NamedTuple


class Cost(NamedTuple):
    """How long training waited, how long the write took, and how much this rank wrote."""

    stall_seconds: float = 0.0
    write_seconds: float = 0.0
    bytes: int = 0


class Costs(NamedTuple):
    """The cost of the last save and of all of them. It is immutable, so that any thread can read it."""

    saves: int = 0
    last: Cost = Cost()
    total: Cost = Cost()

    def plus(self, cost: Cost) -> "Costs":
        total = Cost._make(so_far + more for so_far, more in zip(self.total, cost, strict=True))
        return Costs(self.saves + 1, cost, total)

    def flat(self) -> dict[str, float]:
        """One level of names, such as `last_stall_seconds`, as loggers take them."""
        figures: dict[str, float] = {"saves": self.saves}
        for scope, cost in (("last", self.last), ("total", self.total)):
            for name, value in cost._asdict().items():
                figures[f"{scope}_{name}"] = value
        return figures
