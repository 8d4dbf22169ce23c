"""A plain model of which checkpoints a run must have. It shares no code with relight, and touches no storage.

An operation that was cut short may or may not have happened. So a test holds a set of `Outcome`s, and what is stored
has to satisfy one of them.
"""

import dataclasses
from typing import NamedTuple


class Policy(NamedTuple):
    last: int
    best: bool
    every: int | None


@dataclasses.dataclass(frozen=True, eq=False)
class Save:
    """One call of `save`. Its stamp is in its weights, and is greater than that of any earlier call."""

    stamp: int
    step: int
    parent: "Save | None"  # the whole checkpoint that the job had last resumed from or saved
    partial: bool = False
    healthy: bool = True
    loss: float | None = None  # as it was passed
    rolls_back: bool = False  # whether it is the first save after `resume(step=)`

    @property
    def ancestors(self):
        return [self.parent, *self.parent.ancestors] if self.parent else []

    @property
    def original(self):
        """The first save of this step in its line. Saving a step again keeps the metrics of that one."""
        is_repeat = not self.partial and self.parent and self.parent.step == self.step
        return self.parent.original if is_repeat else self

    def __str__(self):
        kind = "partial " if self.partial else "" if self.healthy else "NaN "
        return f"#{self.stamp} ({kind}step {self.step})"


class Record(NamedTuple):
    """One call of `record`."""

    save: Save
    loss: float


class Outcome(NamedTuple):
    """What the run is, if a certain choice of the operations so far has happened."""

    policy: Policy
    line: tuple[Save, ...] = ()  # in the order of commits, with those that have been pruned
    promised: frozenset[Save] = frozenset()  # those of the line that must exist
    set_aside: frozenset[Save] = frozenset()  # These must exist too.
    records: frozenset[Record] = frozenset()

    @property
    def head(self):
        """What `resume()` must give."""
        return next((save for save in reversed(self.line) if not save.partial), None)

    def loss_of(self, save):
        recorded = (record.loss for record in self.records if record.save.original is save.original)
        return next(recorded, save.original.loss)

    def after(self, operation):
        if isinstance(operation, Record):
            return self._replace(records=self.records | {operation}).needing(operation.save).pruned()
        return self._after_save(operation).pruned()

    def needing(self, save):
        return self._replace(promised=self.promised | {save})

    def pruned(self):
        """A promise ends for good once the policy has let that checkpoint go."""
        return self._replace(promised=self.promised & self._wanted())

    def without_set_aside(self, step):
        """Saving a step again may replace what was set aside."""
        return self._replace(set_aside=frozenset(save for save in self.set_aside if save.step != step))

    def faults(self, stored):
        """Says what is wrong, given the losses of the sound copies of each stored checkpoint."""
        for save in sorted(self.promised | self.set_aside, key=lambda save: -save.stamp):
            if save not in stored:
                yield f"lost {self._role(save)}: {save}"
            elif save in self.promised and not save.partial and self.loss_of(save) not in (None, *stored[save]):
                yield f"lost a metric: {save} has {stored[save]}, not {self.loss_of(save)}"

    def _after_save(self, new):
        ancestors = new.ancestors
        # A mirror may have missed the save that replaced one of these, and then goes on counting it.
        outdated = {save.parent for save in ancestors if save.original is not save}

        def is_left_behind(save):
            if save.partial:
                return new.rolls_back and save.stamp > new.parent.stamp
            return save not in ancestors

        def is_replaced(save):
            return save.original is new.original or (save.partial and new.partial and save.step == new.step)

        left_behind = set(filter(is_left_behind, self.line))
        line = [save for save in self.line if save not in left_behind and not is_replaced(save)]
        # A whole save may take the place of a partial one.
        promised = {save for save in self.promised - outdated if not (save.partial and save.step == new.step)}
        return self._replace(
            line=(*line, new),
            promised=frozenset({*promised, new}),
            set_aside=self.set_aside | (left_behind & self.promised),
        ).without_set_aside(new.step)

    def _wanted(self):
        whole = [save for save in self.line if not save.partial]
        partial = [save for save in self.line if save.partial]
        healthy = [save for save in whole if save.healthy]
        wanted = {*whole[-self.policy.last :], *partial[-self.policy.last :], *healthy[-1:]}
        if self.policy.every:
            wanted.update(save for save in self.line if save.step % self.policy.every == 0)
        ranked = [save for save in whole if self.loss_of(save) is not None]
        if self.policy.best and ranked:
            wanted.add(min(ranked, key=self.loss_of))
        return wanted

    def _role(self, save):
        if save in self.set_aside:
            return "what was set aside"
        if save is self.head:
            return "the newest"
        later = [other for other in self.line if other.stamp > save.stamp and not other.partial]
        if later and save.healthy and not save.partial and not any(other.healthy for other in later):
            return "the newest healthy one"
        return "what the policy keeps"


def surely(outcomes, operation):
    return {outcome.after(operation) for outcome in outcomes}


def maybe(outcomes, operation):
    return outcomes | surely(outcomes, operation)


def maybe_late(outcomes, operation):
    """A frozen job's operation may land after its successor has begun, but never displaces the successor's saves."""

    def can_land(outcome):
        if isinstance(operation, Record):
            return operation.save in outcome.line
        return operation not in outcome.line and outcome.head in (None, *operation.ancestors)

    return outcomes | surely(set(filter(can_land, outcomes)), operation)
