"""What DDP knows: which parameters are replicas, and how it groups their gradients.

DDP regroups its gradient buckets after its first backward pass. On three or more ranks the grouping decides the
order of a sum, so a resumed run is exact only if it starts with the buckets that the saved one had.
"""

import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist

from relight._torch import instances
from relight._torch.sharding import family_of
from relight._torch.wrappers import Anatomy, Stages

# For each bucket, the positions of its parameters among those that DDP reduces.
Buckets = list[list[int]]

# This stands for the buckets of a DDP that has run, but can't yet say how it will regroup. It is stored in checkpoints.
_UNKNOWN: Buckets = [[]]
_CLASS = "DistributedDataParallel"

# For each module that was passed without a wrapper, the DDP wrappers that were found around it. Looking takes a scan
# of the whole heap, which a save does only once.
_AROUND: "weakref.WeakKeyDictionary[torch.nn.Module, list[weakref.ref[Any]]]" = weakref.WeakKeyDictionary()


def replicas(anatomy: Anatomy) -> Iterator[tuple[torch.Tensor, int]]:
    """Yields each parameter that DDP keeps equal, with the family of ranks on which it does (see `family_of`).

    Frozen parameters aren't among them, because DDP never looks at one again after it is built.
    """
    for ddp in _averaging(anatomy):
        family = family_of(ddp.process_group)
        for parameter in _reduced_parameters(ddp):
            yield parameter, family


def trusted_replicas(anatomy: Anatomy) -> Iterator[tuple[list[torch.Tensor], int]]:
    """Yields, a wrapper's at a time, those of the `replicas` that a save needn't compare.

    DDP never averages a parameter that was unfrozen after it was built, and doesn't say which those are. So a wrapper
    that was built around any frozen parameter yields none.
    """
    for ddp in _averaging(anatomy):
        if _reduces_all(ddp):
            trained = [parameter for parameter in ddp._module_parameters if parameter.requires_grad]
            yield trained, family_of(ddp.process_group)


def _averaging(anatomy: Anatomy) -> list[Any]:
    """The DDP wrappers with no hook. A hook may average rarely or never, as in local SGD."""
    return [ddp for ddp in anatomy.wrapped_in(_CLASS) if not ddp._comm_hooks]


def _reduces_all(ddp: Any) -> bool:
    if not hasattr(ddp, "reducer"):
        return False
    return bool(ddp._get_ddp_logging_data()["num_parameter_tensors"] == len(ddp._module_parameters))


def is_wrapped(anatomy: Anatomy) -> bool:
    """Whether the module is, or holds, a DDP wrapper."""
    return bool(anatomy.wrapped_in(_CLASS))


def is_used(anatomy: Anatomy) -> bool:
    """Whether DDP trains the module, even if the user has passed only what is inside the wrapper."""
    return is_wrapped(anatomy) or (dist.is_available() and dist.is_initialized() and bool(_around(anatomy, True)))


def regrouping(anatomy: Anatomy, look_again: bool = False) -> list[Any]:
    """Returns the DDP wrappers that regroup their buckets, on enough ranks for that to change a sum.

    That includes a wrapper around the module, for a user who passes `model.module`.
    """
    wrappers = anatomy.wrapped_in(_CLASS)
    if not wrappers and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 2:
        wrappers = _around(anatomy, look_again)
    return [ddp for ddp in wrappers if _buckets_matter(ddp)]


def forget_wrappers() -> None:
    """Makes the next save look for wrappers again. A script may wrap its model after it has resumed."""
    _AROUND.clear()


def _around(anatomy: Anatomy, look_again: bool) -> list[Any]:
    roots = anatomy.root.children() if type(anatomy.root) is Stages else [anatomy.root]
    return list(dict.fromkeys(ddp for root in roots for ddp in _around_module(root, look_again)))


def _around_module(root: torch.nn.Module, look_again: bool) -> list[Any]:
    known = [reference() for reference in _AROUND.get(root, ())]
    if root in _AROUND and not look_again and all(ddp is not None for ddp in known):
        return known
    wrappers = instances.of(torch.nn.parallel.DistributedDataParallel)
    found = [ddp for ddp in wrappers if any(module is root for module in ddp.modules())]
    if len(found) > 1:  # The ranks couldn't agree on an order, so only one that has been trained with counts.
        found = [ddp for ddp in found if ddp._lazy_init_ran]
        found = found if len(found) == 1 else []
    _AROUND[root] = [weakref.ref(ddp) for ddp in found]
    return found


def settle(ddp: Any, present: Collection[int]) -> Buckets | None:
    """Returns the buckets that the next step will use, or None if they are still those of a new DDP.

    If the next forward pass would regroup the buckets, this does so now. That is a collective, so every rank in
    `present` must call it. `present` are the global ranks that are saving or restoring together.
    """
    all_present = _all_ranks_present(ddp, present)
    if not ddp._has_rebuilt_buckets and all_present and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    if ddp._has_rebuilt_buckets:
        return _current_buckets(ddp)
    has_run = ddp._lazy_init_ran
    will_regroup_later = ddp.static_graph or not all_present
    if has_run and will_regroup_later:
        return _UNKNOWN
    return None


def regroup(ddp: Any, buckets: Buckets, present: Collection[int]) -> bool:
    """Tries to give a DDP the stored `buckets`, and returns whether it has them now. It is collective, like `settle`.

    DDP has no setter for its buckets, and derives them from the order in which the first gradients arrive. So this
    works only on a DDP that hasn't run yet, by showing it zero gradients in the right order.
    """
    parameters = _reduced_parameters(ddp)
    order = [position for bucket in buckets for position in bucket]
    covers_all_parameters = sorted(order) == list(range(len(parameters)))
    can_replay = covers_all_parameters and _is_inert(ddp, parameters)
    is_new = settle(ddp, present) is None
    if is_new and can_replay and _all_ranks_present(ddp, present):
        _replay_gradients(ddp, parameters, order)
    if buckets == _UNKNOWN:
        return False
    # The lists are sorted because each dtype fills buckets of its own, and which of those comes first changes no sum.
    return sorted(settle(ddp, present) or []) == sorted(buckets)


def _buckets_matter(ddp: Any) -> bool:
    order_changes_sums = ddp.process_group.size() > 2
    if not order_changes_sums or not hasattr(ddp, "reducer"):
        return False
    return bool(ddp.static_graph or not ddp.find_unused_parameters)


def _current_buckets(ddp: Any) -> Buckets:
    """Returns the buckets of a DDP that has regrouped them."""
    logged = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices")
    if logged and not ddp.static_graph:
        return [[int(position) for position in bucket.split()] for bucket in logged.split(",")]
    # DDP logs them only in its next forward pass. Asking the reducer is the second choice, because it allocates as
    # much memory as the gradients take.
    positions = {id(parameter): position for position, parameter in enumerate(_reduced_parameters(ddp))}
    return [
        [positions[id(parameter)] for parameter in bucket.parameters()]
        for bucket in ddp.reducer._get_zeros_like_grad_buckets()
    ]


def _replay_gradients(ddp: Any, parameters: list[torch.Tensor], order: list[int]) -> None:
    """Runs a backward pass in which zero gradients arrive in `order`. The parameters keep the gradients they had."""
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    for position in order:
        torch.autograd.backward(parameters[position], torch.zeros_like(parameters[position]))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _all_ranks_present(ddp: Any, present: Collection[int]) -> bool:
    """Whether a collective on the DDP's group would find all of its ranks."""
    return set(dist.get_process_group_ranks(ddp.process_group)) <= set(present)


def _is_inert(ddp: Any, parameters: list[Any]) -> bool:
    """Whether a backward pass runs none of the user's code, and needs no sparse gradient."""
    has_hooks = any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters)
    has_sparse = any(getattr(module, "sparse", False) is True for module in ddp.module.modules())
    return not (has_hooks or has_sparse or ddp._comm_hooks or ddp.static_graph)


def _reduced_parameters(ddp: Any) -> list[torch.Tensor]:
    """Returns the parameters whose gradients DDP averages, in DDP's own order. A tied one comes once."""
    by_id = {
        id(parameter): parameter
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and name not in ddp.parameters_to_ignore
    }
    return list(by_id.values())
