"""Running a model on other weights, or other settings, and leaving it as it was."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import starmap
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.inputs import tensors_in

_BY_FREQUENCY = "scale_grad_by_freq"
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile` and of data parallelism.

    Its operations are watched as they run, and a pass must not wait for other processes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)
    wrapped = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return uncompiled(model.get_submodule("module")) if wrapped else model


def _get_tables(module: nn.Module) -> tuple[Any, Any]:
    return module._parameters, module._buffers


def get_tensors(model: nn.Module, recurse: bool = True) -> list[Tensor]:
    """The parameters and buffers of `model`, once for each module that holds them."""
    tables = (t for m in (model.modules() if recurse else [model]) for t in _get_tables(m))
    return [tensor for table in tables for _, tensor in table.items() if tensor is not None]


def find_parameter(model: nn.Module, name: str) -> Tensor | None:
    """The tensor that `model` holds as its parameter `name`, without a walk over its modules."""
    *path, key = name.split(".")
    module: Any = model
    try:
        for part in path:
            module = module._modules[part]
        return module._parameters[key]
    except (KeyError, AttributeError):
        return None


@contextmanager
def setting(changes: list[tuple[Any, str, Any]]) -> Iterator[None]:
    before = [(owner, key, getattr(owner, key)) for owner, key, _ in changes]
    try:
        for owner, key, value in changes:
            setattr(owner, key, value)
        yield
    finally:
        for owner, key, value in reversed(before):
            setattr(owner, key, value)


@contextmanager
def evaluating(model: nn.Module, chosen: Iterable[Tensor]) -> Iterator[None]:
    """Within the block, the model is in eval mode and just `chosen` require gradients.

    Their gradient hooks, which may clip or mask for training's sake, are off, and so is an
    embedding's scaling of its gradient.
    """
    wanted = set(map(id, chosen))
    # The flags are set directly: an overridden train() may merge or change weights.
    modules = list(model.modules())
    changes: list[tuple[Any, str, Any]] = [(m, "training", False) for m in modules if m.training]
    changes += [(m, _BY_FREQUENCY, False) for m in modules if vars(m).get(_BY_FREQUENCY)]
    for parameter in {
        id(p): p for m in modules for p in m._parameters.values() if p is not None
    }.values():
        if parameter.requires_grad != (id(parameter) in wanted):
            changes.append((parameter, "requires_grad", not parameter.requires_grad))
        if parameter._backward_hooks:
            changes.append((parameter, "_backward_hooks", None))
    with setting(changes):
        yield


@contextmanager
def substituted(
    model: nn.Module, parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]
) -> Iterator[None]:
    """Within the block, every module that holds `parameters[name]` holds `values[name]`.

    `torch.func.functional_call` would leave the values in a module that is registered twice, and
    in the weights that pruning and recurrent layers derive from their parameters and keep.
    """
    by_id = {id(parameters[name]): value for name, value in values.items()}
    replaced, attributes = [], []
    for module in model.modules() if by_id else ():
        slots = [(table, *item) for table in _get_tables(module) for item in table.items()]
        if slots := [slot for slot in slots if id(slot[2]) in by_id]:
            replaced += slots
            attributes.append((vars(module), dict(vars(module))))
    try:
        for table, key, held in replaced:
            table[key] = by_id[id(held)]
        yield
    finally:
        for table, key, held in replaced:
            table[key] = held
        for table, entries in attributes:
            table.update(entries)


def _get_attribute_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The attributes of `module`, its buffers, and the dicts among its own attributes."""
    attributes = vars(module)
    own = (attributes[name] for name in attributes.keys() - _MODULE_ATTRIBUTES)
    return [attributes, module._buffers, *(value for value in own if isinstance(value, dict))]


def _has_stored_tensor(table: dict[Any, Any], previous: dict[Any, Any]) -> bool:
    if len(table) == len(previous) and all(map(is_, table.values(), previous.values())):
        return False
    stored = [value for key, value in table.items() if value is not previous.get(key)]
    stored += [item for value in stored if isinstance(value, dict) for item in value.values()]
    return next(tensors_in(stored), None) is not None


@contextmanager
def preserve_cached_tensors(model: nn.Module) -> Iterator[None]:
    """Afterwards, restore the attributes, dicts and buffers of each module that stored a tensor.

    A cache that a float32 pass fills would break the model's own half-precision passes.
    """
    modules = (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule))
    snapshots = [[(table, dict(table)) for table in _get_attribute_tables(m)] for m in modules]
    try:
        yield
    finally:
        for snapshot in snapshots:
            if any(starmap(_has_stored_tensor, snapshot)):
                for table, entries in snapshot:
                    for key in table.keys() - entries.keys():
                        del table[key]
                    table.update(entries)


def dense_gradients(model: nn.Module) -> list[tuple[Any, str, Any]]:
    """The `setting` under which embeddings' gradients can be part of a vector's."""
    kinds = nn.Embedding, nn.EmbeddingBag
    return [(module, "sparse", False) for module in model.modules() if isinstance(module, kinds)]
