"""Has the FSDP and model-parallel strategies save and load through a `Store`, with each rank handling its own shards.

Left to themselves, they gather the whole state on rank 0 or write DCP's files, and load with no regard to the plugin.
"""

import functools
from collections.abc import Mapping
from typing import Any

from relight._api.adapter_table import ADAPTERS
from relight._api.restore import restore_from
from relight._base.tree import Node
from relight._integrations.lightning.overrides import Method, is_a, override
from relight._integrations.lightning.store import Store, live_state, read
from relight._state.component_graph import ComponentGraph, reshard_modules
from relight._state.restore_options import RestoreOptions
from relight._storage import Location

STRATEGIES = ("FSDPStrategy", "ModelParallelStrategy")

# Where Lightning's checkpoints keep what is sharded: in a file, and in the two kinds of DCP folder.
_SHARDED_KEYS = ("state_dict", "optimizer_states", "model")


def is_sharded(strategy: Any) -> bool:
    return is_a(strategy, *STRATEGIES)


def keep_shards(strategy: Any) -> None:
    """Makes the dict that Lightning saves hold this rank's shards, where they are."""
    override(strategy, "lightning_module_state_dict", functools.partial(_model_state, strategy))
    override(strategy, "optimizer_state", functools.partial(_optimizer_state, strategy))


def take_over(strategy: Any, store: Store) -> None:
    """Has the strategy save and load through `store`. It is for a trainer that has the plugin, and isn't attached."""
    keep_shards(strategy)
    override(strategy, "save_checkpoint", functools.partial(_save, strategy, store))
    override(strategy, "load_checkpoint", functools.partial(_load, strategy, store))
    override(strategy, "teardown", functools.partial(_tear_down, store))


def load(strategy: Any, store: Store, path: Location) -> tuple[dict[str, Any], list[str]]:
    """Collective. Fills the model and the optimizers. Returns the rest of the dict, and why that wasn't exact."""
    world = store.world(strategy)
    source, stored = store.open(path, world.rank)
    state = {"model": strategy.model}
    has_optimizers = "optimizer_states" in stored or "optimizer_0" in stored
    if has_optimizers and strategy.lightning_module.trainer.state.fn == "fit":
        state = live_state(strategy)
    options = RestoreOptions(strict=strategy.lightning_module.strict_loading)
    with world.meet("restore") as meeting:
        restored, _ = restore_from(source.path, store.options.storage_options, state, options, False, meeting)
    optimizer_keys = [key for key in stored if str(key).removeprefix("optimizer_").isdigit()]
    rest = read(source, stored, without=[*_SHARDED_KEYS, *optimizer_keys])
    # With `strict_loading=False`, the script has said that it leaves out some weights on purpose.
    is_exact = restored.exact or not options.strict
    return rest, [] if is_exact else restored.notes


def _captured(strategy: Any, live: Any) -> Node:
    state = live_state(strategy)
    graph = ComponentGraph(state, is_saving=True)
    reshard_modules(graph)
    path = next(name for name, component in state.items() if component is live)
    adapter = ADAPTERS.find(live)
    assert adapter
    node: Node = adapter.capture(live, path, graph)
    return node


def _model_state(strategy: Any, _original: Method) -> dict[str, Any]:
    # A plain dict, because `on_save_checkpoint` may change it.
    weights: dict[str, Any] = _captured(strategy, strategy.model).state.rows
    return weights


def _optimizer_state(strategy: Any, _original: Method, optimizer: Any) -> Node:
    return _captured(strategy, optimizer)


def _save(
    strategy: Any,
    store: Store,
    _original: Method,
    checkpoint: Mapping[str, Any],
    filepath: Location,
    storage_options: Any = None,
) -> None:
    store.save(checkpoint, strategy.broadcast(filepath), storage_options, store.world(strategy), strategy)


def _load(strategy: Any, store: Store, _original: Method, checkpoint_path: Location, **_: Any) -> dict[str, Any]:
    checkpoint, _reasons = load(strategy, store, strategy.broadcast(checkpoint_path))
    return checkpoint


def _tear_down(store: Store, original: Method) -> None:
    try:
        store.close()
    finally:
        original()
