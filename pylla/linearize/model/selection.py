"""Which of a model's weights are uncertain."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def named(model: nn.Module, names: Iterable[str]) -> list[str]:
    """The parameters that have these names, or lie in modules that do, in the model's order."""
    everything = list(model.named_parameters(remove_duplicate=False))
    chosen = set()
    for wanted in [names] if isinstance(names, str) else names:
        found = {id(p) for name, p in everything if f"{name}.".startswith(f"{wanted}.")}
        if not found:
            raise ValueError(f"the model has no parameter, or module with one, named {wanted!r}")
        chosen |= found
    return [name for name, p in model.named_parameters() if id(p) in chosen]


_ELEMENTWISE = re.compile(r"(__[ri]?)?(add|r?sub|mul|(true)?_?div(ide)?|pow|cat)_*|\w*_norm")


class _LayerFinder(TorchFunctionMode):
    """Notes the graph's nodes at which a weight matrix, or something made of one, meets data."""

    def __init__(self, matrices: Iterable[Tensor], others: Iterable[Tensor]) -> None:
        # Each tensor is kept, so that its id stays its own.
        self.weights: dict[int, tuple[Tensor, list[int]]] = {id(p): (p, []) for p in others}
        self.weights |= {id(p): (p, [id(p)]) for p in matrices}
        self.layers: dict[Any, list[int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        values = [*args, *(kwargs or {}).values()]
        values += [item for value in values if isinstance(value, list | tuple) for item in value]
        operands = [id(value) for value in values if isinstance(value, Tensor)]
        used = [matrix for at in operands if at in self.weights for matrix in self.weights[at][1]]
        results = result if isinstance(result, tuple) else (result,)
        if operands and all(at in self.weights for at in operands):
            self.weights |= {id(t): (t, used) for t in results if isinstance(t, Tensor)}
        elif used and not _ELEMENTWISE.fullmatch(func.__name__):
            self.layers |= {getattr(tensor, "grad_fn", None): used for tensor in results}
            if isinstance(result, Tensor):  # an in-place activation could bypass a view's node
                return result.clone()
        return result


def last_layer(model: nn.Module, forward: Callable[[], Tensor]) -> list[str]:
    """The trainable parameters of each layer that has no other between it and `forward`'s result.

    A scale, a norm or an activation's slope does not count as a layer.
    """
    parameters = trainable(model)
    matrices = [p for p in parameters.values() if p.ndim > 1]
    others = [
        t for t in (*model.parameters(), *model.buffers()) if t.ndim < 2 or not t.requires_grad
    ]
    with _LayerFinder(matrices, others) as finder:
        pending, reached, heads = [forward().grad_fn], set(), set()
    while pending:
        if (node := pending.pop()) is not None and node not in reached:
            reached.add(node)
            if node in finder.layers:
                heads.update(finder.layers[node])
            else:
                pending.extend(child for child, _ in node.next_functions)
    if not heads:
        raise ValueError("found no last layer with trainable weights; pass last_layer_name")
    # A tied weight has several holders; the head is registered last.
    holders = {
        id(p): name.partition("parametrizations")[0].rstrip(".")
        for name, module in model.named_modules()
        for p in module.parameters(recurse=False)
    }
    layers = [model.get_submodule(holders[head]) for head in heads]
    own = {id(p) for m in layers for p in m.parameters(recurse=hasattr(m, "parametrizations"))}
    return [name for name, p in parameters.items() if id(p) in own]
