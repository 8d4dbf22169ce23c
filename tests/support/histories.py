"""Plays one seeded history of a run: jobs that save, are frozen, killed and requeued, checked against `run_model`."""

import collections
import contextlib
import random
from typing import NamedTuple

import torch
from torch import nn

import relight
from support.jobs import Job
from support.run_model import Outcome, Policy, Record, Save, maybe, maybe_late, surely

PARTIAL_LOSS = 0.0  # It would be the best of all, if a whole save inherited it.


class Layout(NamedTuple):
    """Where a run is kept."""

    run: str  # "shared disk", "own disk" or "bucket"
    mirror: str | None  # "disk" or "bucket"
    calls: int  # about how many storage calls a save makes there


class BrokenPromiseError(AssertionError):
    """Its message is the kind of fault, a colon, and the details."""


def new_state():
    return {"model": nn.ParameterDict({"w": nn.Parameter(torch.zeros(3))}), "frozen": torch.arange(4.0)}


def weights_of(save):
    return torch.tensor([save.stamp, save.step, 1.0 if save.healthy else torch.nan])


class Writer:
    """A job, its `Checkpointer`, and what the model knows about them."""

    def __init__(self, name, job, place, options):
        self.name, self.job = name, job
        self.state = new_state()
        self.checkpointer = relight.Checkpointer(place, self.state, **options)
        self.head = None  # the whole checkpoint that it last resumed from or saved
        self.rolls_back = False
        self.has_resumed = False
        self.is_superseded = False
        self.is_overtaken = False  # whether a job that was frozen inside `resume` has woken, and so came after it
        self.unsettled = []  # its operations that may yet land, in the run's folder or in the mirror
        self.last_acts = []  # what it still does once it is woken

    def save(self, save):
        self.state["model"]["w"].data.copy_(weights_of(save))
        metrics = None if save.loss is None else {"loss": save.loss}
        self.checkpointer.save(save.step, metrics=metrics, only=["model"] if save.partial else None)
        self.checkpointer.wait()


class History:
    """`play` raises `BrokenPromiseError`, or returns counts of what happened. `story` tells it in words.

    With `moment`, the first job is frozen before its call of that number, whatever the seed says.
    """

    def __init__(self, seed, layout, disk, bucket, moment=None):
        self.story, self.counts = [], collections.Counter()
        self.reached_moment = False
        self._rng = rng = random.Random(seed)
        self._layout, self._disk, self._moment = layout, disk, moment
        self._place = f"{bucket}/run" if layout.run == "bucket" else f"{disk}/run"
        self._mirror = layout.mirror and f"{bucket if layout.mirror == 'bucket' else disk}/mirror"
        policy = Policy(last=rng.choice([1, 1, 2]), best=rng.random() < 0.5, every=rng.choice([None, None, 3]))
        keep = [policy.last, *[relight.Best("loss")] * policy.best, *[relight.Every(3)] * bool(policy.every)]
        flags = {"incremental": rng.random() < 0.3, "background": rng.random() < 0.7}
        self._options = {"keep": keep, "mirror": self._mirror, "signals": (), **flags}
        self._has_flock = rng.random() < 0.5
        self._diverges = rng.random() < 0.25
        self.story.append(f"{policy}, {flags}, flock: {self._has_flock}")

        self._outcomes = {Outcome(policy)}
        self._mirror_outcomes = {Outcome(policy)}  # what the run would be if only the mirror were left
        self._saves, self._losses = {}, {}  # by stamp; and for each loss, the original save that it was given to
        self._writers, self._frozen = [], []
        self._late = []
        self._is_mirror_away = False

    def play(self):
        try:
            if self._moment is not None:
                self._live(["save", "save", self._rng.choice(["again", "record"])], "frozen")
                self._rng.seed(self._rng.random() + self._moment)  # Each moment gets another successor.
            for _ in range(self._rng.randint(2, 3) if self._moment is None else 1):
                acts = self._rng.choices(
                    ["save", "again", "partial", "record"], [6, 1, 1, 2], k=self._rng.randint(1, 4)
                )
                fates = ["frozen", "frozen", "killed", "ends"] if self._moment is None else ["ends"]
                self._live(acts, self._rng.choice(fates))
            self._live(["save"], "ends")
            while self._frozen:
                self._wake(self._frozen[0], self._writers[-1])
            self._live([], "ends", is_last=True)
        finally:
            for writer in self._writers:
                self._end(writer)
        return self.counts

    def _live(self, acts, fate, is_last=False):
        """The life of one job, until it ends or meets its fate."""
        rng = self._rng
        writer = self._start()
        acts = ["resume", *acts, "close"]
        is_swept = self._moment is not None and len(self._writers) == 1
        fatal_act = None if fate == "ends" or is_swept else rng.choice([0, *[*range(1, len(acts))] * 3])
        self._fatal_call = ("any", self._moment) if is_swept else None
        for number, act in enumerate(acts):
            if self._mirror and (self._is_mirror_away if is_last else rng.random() < 0.1 + 0.3 * self._is_mirror_away):
                self._is_mirror_away = not self._is_mirror_away
                self._tell("outages" if self._is_mirror_away else None, f"mirror away: {self._is_mirror_away}")
            if number == fatal_act:
                self._fatal_call = self._coming_call(writer.job, act)
            if self._frozen and rng.random() < 0.4:  # It pauses there, and a frozen job runs meanwhile.
                writer.job.stops.add(self._coming_call(writer.job, act))
            writer.job.stops.add(self._fatal_call)
            if not getattr(self, f"_{act}")(writer):
                break
        if writer.job.stopped_at:
            self.reached_moment |= is_swept
            self._tell(fate, f"{writer.name} is {fate} before {writer.job.stopped_at}")
        if writer.job.stopped_at and fate == "frozen":
            writer.last_acts = ["save", "close"] if rng.random() < 0.5 and act != "close" else ["close"]
            self._frozen.append(writer)
        else:
            self._end(writer)
        self._check()

    def _coming_call(self, job, act):
        """Chooses a call that `act` will probably make. Decisive calls are few, so they get half of the chances."""
        kind = self._rng.choice(["any", "decisive"])
        in_a_save = self._layout.calls if kind == "any" else 12 if self._mirror else 6
        return kind, job.calls[kind] + self._rng.randrange(1 + in_a_save // {"resume": 3, "close": 8}.get(act, 1))

    def _start(self):
        name = "ABCDEFG"[len(self._writers)]
        previous = self._writers[-1] if self._writers else None
        stays = previous and previous not in self._frozen and self._rng.random() < 0.6
        host = previous.job.host if stays else f"host-{name}"
        if self._layout.run == "own disk" and not stays:
            self._place = f"{self._disk}/{host}"
            self._outcomes = self._mirror_outcomes
            self._tell("lost disks" if previous else None, f"{host} has an empty disk")
        for operation in self._late:
            self._outcomes = maybe_late(self._outcomes, operation)
            self._mirror_outcomes = maybe_late(self._mirror_outcomes, operation)
        self._outcomes = {outcome.pruned() for outcome in self._outcomes}
        job = Job(host, self._has_flock, lambda path: self._is_mirror_away and "mirror" in path)
        self._writers.append(Writer(name, job, self._place, self._options))
        self._tell(None, f"{name} starts on {host}")
        return self._writers[-1]

    def _end(self, writer):
        if writer.checkpointer:
            writer.job.kill(writer.checkpointer.close)
            writer.checkpointer = None

    def _perform(self, writer, work, excused=()):
        """Returns "done", "stopped" if the job met its fate, or "refused" if it raised an error that it may."""
        writer.job.begin(work)
        while not writer.job.go_on():
            if self._fatal_call in writer.job.reached:
                return "stopped"
            if self._frozen:
                self._tell(None, f"{writer.name} pauses before {writer.job.stopped_at}")
                self._wake(self._rng.choice(self._frozen), writer)
            writer.job.wake()
        try:
            writer.job.result()
        except Exception as error:
            self._tell(None, f"{writer.name} gets {type(error).__name__}: {error}")
            if isinstance(error, excused) or (writer.is_overtaken and isinstance(error, relight.CheckpointError)):
                return "refused"
            raise BrokenPromiseError(f"the live writer's call failed: {error!r}") from error
        return "done"

    def _resume(self, writer):
        wholes = [save for save in self._saves.values() if not save.partial]
        in_line = [save for save in wholes if all(save in outcome.line for outcome in self._outcomes)]
        target = self._rng.choice(in_line[-3:]) if in_line and self._rng.random() < 0.3 else None
        excused = (relight.StorageError,) if self._is_mirror_away else ()
        if target and (self._is_mirror_away or not self._is_promised(target)):
            # A frozen job may have published a root for that step late, after its files had been swept.
            excused += (relight.CheckpointNotFoundError, relight.CorruptCheckpointError)
        self._tell("roll-backs" if target else None, f"{writer.name} resumes {target or ''}")
        if self._perform(writer, lambda: writer.checkpointer.resume(step=target and target.step), excused) != "done":
            return False
        writer.has_resumed = True
        for frozen in self._frozen:
            frozen.is_superseded = True
        writer.head = got = self._identify(writer.state["model"]["w"].data) if writer.job.result().path else None
        self._tell(None, f"{writer.name} has {got}")
        if not target:
            fitting = {outcome for outcome in self._outcomes if outcome.head is got}
        elif got is target or (self._is_promised(target) and not self._is_mirror_away):
            fitting = {outcome.needing(got) for outcome in self._outcomes if got in outcome.line}
        else:
            return False  # The step had been pruned, and another line's checkpoint of it was taken.
        if not fitting:
            expected = target or " or ".join({str(outcome.head) for outcome in self._outcomes})
            raise BrokenPromiseError(f"resumed the wrong checkpoint: {got}, not {expected}")
        self._outcomes = fitting
        writer.rolls_back = bool(target)
        return True

    def _new_save(self, writer, step, **more):
        save = Save(len(self._saves) + 1, step, writer.head, rolls_back=writer.rolls_back, **more)
        self._saves[save.stamp] = save
        if save.loss:
            self._losses[save.loss] = save
        return save

    def _next_save(self, writer):
        head = writer.head
        healthy = not (self._diverges and self._rng.random() < (0.4 if not head or head.healthy else 0.8))
        loss = 1 + self._rng.random() if healthy and self._rng.random() < 0.5 else None
        return self._new_save(writer, head.step + 1 if head else 1, healthy=healthy, loss=loss)

    def _save(self, writer, save=None):
        save = save or self._next_save(writer)
        self._tell("partial saves" if save.partial else "saves", f"{writer.name} saves {save}, loss {save.loss}")
        self.counts["NaN saves"] += not save.healthy
        self._mirror_outcomes = {outcome.without_set_aside(save.step) for outcome in self._mirror_outcomes}
        if self._change(writer, save, lambda: writer.save(save)) != "done":
            return False
        writer.rolls_back = False
        writer.head = writer.head if save.partial else save
        return True

    def _again(self, writer):
        head = writer.head
        return self._save(writer, head and self._new_save(writer, head.step, healthy=head.healthy))

    def _partial(self, writer):
        step = (writer.head.step if writer.head else 1) + self._rng.randrange(2)
        return self._save(writer, self._new_save(writer, step, partial=True, loss=PARTIAL_LOSS))

    def _record(self, writer):
        recent = [writer.head, *writer.head.ancestors][:3] if writer.head else []
        fit = [save for save in recent if save.healthy and save.original not in self._losses.values()]
        fit = [save for save in fit if all(save in outcome.line for outcome in self._outcomes)]
        if not fit:
            return self._save(writer)
        record = Record(self._rng.choice(fit), 1 + self._rng.random())
        excused = (relight.CheckpointError,) if self._is_mirror_away else ()
        if not self._is_promised(record.save):
            if record.save not in self._stored(self._place):
                return True
            excused += (relight.CheckpointNotFoundError,)
        self._losses[record.loss] = record.save.original
        self._tell("records", f"{writer.name} records {record.loss} for {record.save}")

        def work():
            writer.checkpointer.record(record.save.step, {"loss": record.loss})

        return self._change(writer, record, work, excused) != "stopped"

    def _change(self, writer, operation, work, excused=()):
        """Performs a save or a record, and keeps the model in step with it."""
        before = self._outcomes
        self._outcomes = maybe(before, operation)
        self._mirror_outcomes = maybe(self._mirror_outcomes, operation) if self._mirror else self._mirror_outcomes
        writer.unsettled.append(operation)
        late_before = len(self._late)
        ending = self._perform(writer, work, excused)
        if ending != "done":
            return ending
        for late in self._late[late_before:]:
            before = maybe_late(before, late) if isinstance(late, Record) else before
        self._outcomes = surely(before, operation)
        if self._mirror and (self._is_mirror_away or writer.is_overtaken):
            return ending
        writer.unsettled.clear()
        if self._mirror:  # It has caught up, but what had been set aside before it could be copied never is.
            copied = frozenset.intersection(*(each.promised | each.set_aside for each in self._mirror_outcomes))
            self._mirror_outcomes = {each._replace(set_aside=each.set_aside & copied) for each in self._outcomes}
        return ending

    def _close(self, writer):
        self._tell(None, f"{writer.name} closes")
        self._perform(writer, writer.checkpointer.close, (relight.StorageError,) if self._is_mirror_away else ())
        return False

    def _wake(self, writer, live):
        """Lets a frozen job run for a few calls, or to its end. Any `CheckpointError` is a fair answer to it."""
        job = writer.job
        job.stops = {self._coming_call(job, "resume")} if self._rng.random() < 0.3 else set()
        self._tell("wakings", f"{writer.name} wakes")
        live.is_overtaken |= not writer.has_resumed
        for operation in writer.unsettled:
            self._late.append(operation)
            if isinstance(operation, Record):
                self._outcomes = maybe_late(self._outcomes, operation)
        job.wake()
        while job.go_on():
            try:
                job.result()
            except relight.CheckpointError as error:
                self._tell(None, f"{writer.name} gets {type(error).__name__}: {error}")
            except Exception as error:
                raise BrokenPromiseError(f"a superseded writer crashed: {error!r}") from error
            if not writer.last_acts:
                self._frozen.remove(writer)
                self._end(writer)
                break
            if writer.last_acts.pop(0) == "close":
                self._tell(None, f"{writer.name} closes")
                job.begin(writer.checkpointer.close)
            elif writer.is_superseded and writer.has_resumed:
                save = self._next_save(writer)
                self._tell(None, f"{writer.name} saves {save}, loss {save.loss}")
                job.begin(lambda save=save: writer.save(save))
        else:
            self._tell(None, f"{writer.name} is frozen before {job.stopped_at}")
        self._check()

    def _check(self):
        self.counts["checks"] += 1
        mirrored = self._stored(self._mirror) if self._mirror else {}
        anywhere = self._stored(self._place)
        for save, losses in mirrored.items():
            anywhere[save] += losses
        self._require(self._outcomes, anywhere, "")
        if self._mirror:
            self._require(self._mirror_outcomes, mirrored, "the mirror ")

    def _require(self, outcomes, stored, where):
        faults = min((list(outcome.faults(stored)) for outcome in outcomes), key=lambda faults: (len(faults), faults))
        if faults:
            raise BrokenPromiseError(f"{where}{'; '.join(faults)}. Stored: {', '.join(map(str, stored))}")

    def _stored(self, place):
        """The loss of each copy that verifies, by the save that it holds."""
        stored = collections.defaultdict(list)
        for checkpoint in relight.list_checkpoints(place):
            with contextlib.suppress(relight.CorruptCheckpointError):  # If it is needed, it will be missed.
                checkpoint.verify()
                save = self._identify(checkpoint.read("model")["w"])
                loss = checkpoint.metrics.get("loss")
                if (checkpoint.step, checkpoint.partial) != (save.step, save.partial):
                    raise BrokenPromiseError(f"wrong values: {checkpoint} holds {save}")
                if loss is not None and not save.partial and self._losses.get(loss) is not save.original:
                    raise BrokenPromiseError(f"another checkpoint's metric: {save} has {loss} in {checkpoint.path}")
                stored[save].append(loss)
        return stored

    def _identify(self, weights):
        save = self._saves.get(int(weights[0]))
        if not save or not torch.equal(weights.nan_to_num(-1), weights_of(save).nan_to_num(-1)):
            raise BrokenPromiseError(f"wrong values: {weights}")
        return save

    def _is_promised(self, save):
        return all(save in outcome.promised for outcome in self._outcomes)

    def _tell(self, kind, line):
        self.story.append(line)
        if kind:
            self.counts[kind] += 1
