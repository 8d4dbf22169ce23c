"""The adapter for learning-rate schedulers. Their functions stay the live ones."""

from typing import Any

from relight._base.tree import Node, Opaque
from relight._state import held_values, values
from relight._state.adapter_interface import Planner
from relight._state.adapters import scheduler_settings, stateful
from relight._state.adapters.scheduler_settings import Part
from relight._state.component_graph import ComponentGraph
from relight._state.schedules import Schedule
from relight._state.thunks import Action, do_nothing
from relight._torch import optimizers
from relight._torch.wrappers import torch_bases


def matches(live: Any) -> bool:
    return "LRScheduler" in torch_bases(type(_unwrap(live)))


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    scheduler = _unwrap(live)
    facts = {
        "nested": scheduler_settings.nested_classes(scheduler),
        "bound": scheduler_settings.bound_arguments(scheduler),
        "shared": _shared_functions(scheduler),
    }
    info = {name: fact for name, fact in facts.items() if fact}
    return Node("scheduler", type(scheduler).__qualname__, held_values.without_code(live.state_dict()), info)


def plan_restore(live: Any, stored: Any, path: str, planner: Planner) -> Action:
    findings = planner.findings
    scheduler = _unwrap(live)
    class_name = type(scheduler).__qualname__
    current = live.state_dict()
    info: dict[str, Any] = {}
    state = stored
    if isinstance(stored, Node) and stored.kind in values.STATEFUL:
        info = stored.info
        state = stored.state
    elif isinstance(stored, Opaque) and stored.name.endswith(f".{type(scheduler).__name__}"):
        state = stored.state  # Another tool has pickled the scheduler as a whole.
    # A scheduler takes any dict into its own attributes, and would carry on with a mixture of two classes.
    has_class = isinstance(stored, Node) and stored.kind == "scheduler"
    if (has_class and stored.name != class_name) or (isinstance(current, dict) and not isinstance(state, dict)):
        findings.differs(path, stored, class_name)
        return do_nothing
    if planner.stored.is_per_rank(state):
        findings.per_rank(path)
        return do_nothing
    if isinstance(state, dict) and not planner.stored.source.records_classes:
        state = {key: value for key, value in state.items() if key != "optimizer"}
    state = held_values.with_live_code(state, current)  # This is a copy, which may be changed.
    parts = list(scheduler_settings.parts(scheduler, state, path))
    problem = _problem_with_classes(parts, info, planner.stored.source.records_classes)
    if problem:
        findings.mismatch(path, problem)
        return do_nothing
    has_changed = _compare_settings(parts, info, planner)
    for part in parts:
        scheduler_settings.cover_live_groups(part)
    load_state = stateful.plan_load(live, current, state, path, planner)

    def load() -> None:
        for part in parts:
            _add_functions_for_new_groups(part, info.get("shared") if part.scheduler is scheduler else None, planner)
        load_state()

    if planner.options.hyperparameters == "stored" or not parts or not hasattr(scheduler, "optimizer"):
        return load
    planner.schedules.add_schedule(Schedule(scheduler, state.get("last_epoch"), has_changed, load))
    return do_nothing


def _compare_settings(parts: list[Part], info: dict[str, Any], planner: Planner) -> bool:
    """Reports the settings that differ, and puts the live ones into the stored state if those are to win.

    Returns whether there are any.
    """
    if not parts:
        return False
    findings = planner.findings
    changes = [change for part in parts for change in scheduler_settings.changes(part)]
    # Private attributes are mostly derived from public ones, which say the same more plainly.
    public = [change for change in changes if not change.name.startswith("_") or change.name == "_milestones"]
    for change in public or changes:
        if planner.options.hyperparameters == "live":
            findings.inexact(f"{change}; the live value is kept")
        else:
            findings.note(f'{change}; the stored value is used. Pass hyperparameters="live" to keep the live one')
    if planner.options.hyperparameters == "live":
        for change in changes:
            change.holder[change.name] = change.live

    stored_bound = info.get("bound")
    has_other_function = False
    if isinstance(stored_bound, dict):
        for name, value in scheduler_settings.bound_arguments(parts[0].scheduler).items():
            if stored_bound.get(name, value) != value:
                has_other_function = True
                difference = f"{parts[0].path}/{name}: stored {stored_bound[name]}, live {value}"
                findings.inexact(f"{difference}; the live function is used")
    return bool(changes) or has_other_function


def _problem_with_classes(parts: list[Part], info: dict[str, Any], records_classes: bool) -> str | None:
    """Why the stored state is that of other schedulers than the live ones, or None if it may be theirs."""
    if not parts:
        return None
    live_nested = scheduler_settings.nested_classes(parts[0].scheduler)
    stored_nested = info.get("nested")
    if isinstance(stored_nested, list):
        if stored_nested == live_nested:
            return None
        return f"stored with {', '.join(map(str, stored_nested))} inside, live with {', '.join(live_nested)}"
    for part in parts:
        stored_inner = part.stored.get("_schedulers")
        live_count = len(optimizers.inner_schedulers(part.scheduler))
        if isinstance(stored_inner, list) and len(stored_inner) != live_count:
            return f"stored with {len(stored_inner)} schedulers inside, live with {live_count}"
    for part in parts[1:] if records_classes else parts:
        problem = _sign_of_other_class(part)
        if problem:
            return problem
    return None


def _sign_of_other_class(part: Part) -> str | None:
    """Where a scheduler's class isn't recorded, its attributes have to tell."""
    current = held_values.without_code(part.scheduler.state_dict())
    stored = held_values.without_code(part.stored)
    # Private attributes, and `verbose`, come and go with versions of torch.
    absent = [key for key in current if key not in stored and not key.startswith("_")]
    unknown = [key for key in stored if key not in current and not str(key).startswith("_") and key != "verbose"]
    if (absent and unknown) or set(current).isdisjoint(stored):
        return f"stored by another class than {type(part.scheduler).__name__}: it lacks {', '.join(absent)}"
    return None


def _shared_functions(scheduler: Any) -> list[int]:
    """For each group of a scheduler that has a function for each, the first group that has the same function."""
    identities = list(map(id, getattr(scheduler, "lr_lambdas", ())))
    first_group = {identity: group for group, identity in reversed(list(enumerate(identities)))}
    return [first_group[identity] for identity in identities] if len(identities) > 1 else []


def _add_functions_for_new_groups(part: Part, shared: Any, planner: Planner) -> None:
    """Gives a scheduler such as `LambdaLR` a function for each group that the saved run had added."""
    functions = getattr(part.scheduler, "lr_lambdas", None)
    stored = part.stored.get("lr_lambdas")
    if not functions or not isinstance(functions, list) or not isinstance(stored, list):
        return
    for group in range(len(functions), len(stored)):
        twin: Any = shared[group] if isinstance(shared, list) and group < len(shared) else None
        if twin not in range(group):
            twin = group - 1
            planner.findings.inexact(
                f"{part.path}/lr_lambdas/{group}: the live scheduler has no function for this group, and uses the "
                "previous group's. Set it after the restore"
            )
        functions.append(functions[twin])


def _unwrap(live: Any) -> Any:
    """The scheduler that Accelerate has wrapped in `live`, or else `live` itself."""
    return live.scheduler if type(live).__name__ == "AcceleratedScheduler" else live
