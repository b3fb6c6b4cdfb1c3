"""One backward pass for R cotangents at once, by walking autograd's graph.

The engine would take R passes, each too small for an efficient convolution, and their results
would then have to be stacked. Here a gradient is [R, *shape] throughout. A node with no rule below
is called once for each cotangent.

Node classes differ between backends and torch versions. A rule therefore declares the saved
attributes that it reads, and a graph with a node that lacks one of them goes to the engine.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Node = Any

_GENERATED = re.compile(r"\w+Backward\d")


class Rule(NamedTuple):
    """The batched backward formula of one node class."""

    # (node, gradient at its output, *saved attributes) -> gradients at its inputs, or None to
    # have the node called once for each cotangent.
    formula: Callable[..., Sequence[Tensor | None] | None]
    attributes: tuple[str, ...] = ()  # without the prefix `_saved_`

    def supports(self, node_class: type) -> bool:
        return all(hasattr(node_class, f"_saved_{name}") for name in self.attributes)

    def __call__(self, node: Node, g: Tensor) -> Sequence[Tensor | None] | None:
        return self.formula(node, g, *(getattr(node, f"_saved_{name}") for name in self.attributes))


def _shape(node: Node, index: int) -> Sequence[int]:
    child, slot = node.next_functions[index]
    return child._input_metadata[slot].shape


def _only_input(node: Node, index: int = 0) -> bool:
    return all(
        (child is None) != (at == index) for at, (child, _) in enumerate(node.next_functions)
    )


def _entrywise(node: Node, g: Tensor) -> list[Tensor | None]:
    slopes = node(torch.ones_like(g[0]))
    return [g * (slopes[0] if isinstance(slopes, tuple) else slopes)]


def _relu(node: Node, g: Tensor, result: Tensor) -> list[Tensor | None]:
    return [torch.ops.aten.threshold_backward(g, result, 0)]


def _relu_in_place(node: Node, g: Tensor, result: Tensor) -> list[Tensor | None]:
    return [torch.ops.aten.threshold_backward(g, result, 0, grad_input=g)]


def _batch_norm(
    node: Node, g: Tensor, training: bool, variance: Tensor, weight: Tensor | None, epsilon: float
) -> list[Tensor | None] | None:
    if training or not _only_input(node):
        return None
    scale = (variance + epsilon).rsqrt()
    scale = scale if weight is None else scale * weight
    # Spread over one example, in g's layout, so that the product's inner loop is long.
    return [g * torch.empty_like(g[0, 0]).copy_(scale.view(-1, *[1] * (g.ndim - 3)))]


def _add(node: Node, g: Tensor, alpha: float) -> list[Tensor | None] | None:
    return [g, g] if alpha == 1 else None


def _reshape(node: Node, g: Tensor) -> list[Tensor | None]:
    return [g.reshape(len(g), *_shape(node, 0))]


def _addmm(node: Node, g: Tensor, alpha: float, matrix: Tensor) -> list[Tensor | None] | None:
    return [None, g @ matrix.T] if alpha == 1 and _only_input(node, 1) else None


def _mm(node: Node, g: Tensor, matrix: Tensor) -> list[Tensor | None] | None:
    return [g @ matrix.T] if _only_input(node) else None


def _rows(g: Tensor, x: Tensor, last: bool) -> tuple[Tensor, Tensor]:
    """g as a batch of R·N, and a stand-in for the input x that has as many; channels `last`?"""
    layout = torch.channels_last if last else torch.contiguous_format
    rows, options = g.flatten(0, 1), {"dtype": x.dtype, "device": x.device, "memory_format": layout}
    return rows.contiguous(memory_format=layout), torch.empty(len(rows), *x.shape[1:], **options)  # type: ignore[call-overload]


def _convolution(
    node: Node, g: Tensor, x: Tensor, weight: Tensor, *geometry: Any
) -> list[Tensor | None] | None:
    if not _only_input(node):
        return None
    # oneDNN is three times as fast with channels last, but slower if they are few.
    rows = _rows(g, x, x.ndim == 4 and x.shape[1] >= 8)
    found = torch.ops.aten.convolution_backward(
        *rows, weight, None, *geometry, (True, False, False)
    )
    return [found[0].unflatten(0, g.shape[:2])]


def _max_pool(
    node: Node, g: Tensor, x: Tensor, indices: Tensor, *geometry: Any
) -> list[Tensor | None] | None:
    if g.ndim != 5:
        return None
    rows, indices = _rows(g, x, x.stride(1) == 1), torch.cat([indices] * len(g))
    found = torch.ops.aten.max_pool2d_with_indices_backward(*rows, *geometry, indices)
    return [found.unflatten(0, g.shape[:2])]


_ACTIVATIONS = ("Tanh", "Sigmoid", "Gelu", "Silu", "Softplus", "Hardtanh", "Hardswish", "Mish")
_VIEWS = ("View", "UnsafeView", "ReshapeAlias")
_BATCH_NORM = ("training", "running_var", "weight")
_WINDOW = ("stride", "padding", "dilation")

RULES: dict[str, Rule] = {
    **{f"{name}Backward0": Rule(_entrywise) for name in _ACTIVATIONS},
    **{f"{name}Backward{i}": Rule(_entrywise) for name in ("Elu", "LeakyRelu") for i in (0, 1)},
    **{f"{name}Backward0": Rule(_reshape) for name in _VIEWS},
    "NativeBatchNormBackward0": Rule(_batch_norm, (*_BATCH_NORM, "eps")),
    "CudnnBatchNormBackward0": Rule(_batch_norm, (*_BATCH_NORM, "epsilon")),
    "MiopenBatchNormBackward0": Rule(_batch_norm, (*_BATCH_NORM, "epsilon")),
    "ReluBackward0": Rule(_relu, ("result",)),
    "CloneBackward0": Rule(lambda _, g: [g]),
    "AddBackward0": Rule(_add, ("alpha",)),
    "AddmmBackward0": Rule(_addmm, ("alpha", "mat2")),
    "MmBackward0": Rule(_mm, ("mat2",)),
    "ConvolutionBackward0": Rule(
        _convolution, ("input", "weight", *_WINDOW, "transposed", "output_padding", "groups")
    ),
    "MaxPool2DWithIndicesBackward0": Rule(
        _max_pool, ("self", "result1", "kernel_size", *_WINDOW, "ceil_mode")
    ),
}

# Their results share no memory with their arguments, and so may be overwritten.
_FRESH = {_convolution, _max_pool, _addmm, _mm, _batch_norm, _relu, _relu_in_place}


def _one_by_one(node: Node, grads: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    calls = (node(*(None if g is None else g[r] for g in grads)) for r in range(count))
    found = zip(*(each if isinstance(each, tuple) else (each,) for each in calls), strict=True)
    return [None if parts[0] is None else torch.stack(parts) for parts in found]


def sort_nodes(root: Node, edges: Sequence[GradientEdge]) -> list[Node]:
    """The nodes between `root` and `edges`, each before those that it feeds."""
    wanted, leads = {edge.node for edge in edges}, dict[Node, bool]()
    order, pending = [], [(root, False)]
    while pending:
        node, visited = pending.pop()
        children = [child for child, _ in node.next_functions if child is not None]
        if visited:
            feeds = any(leads[child] for child in children)
            leads[node] = feeds or node in wanted
            order += [node] * feeds
        elif node not in leads:
            leads[node] = False
            pending += [(node, True), *((child, False) for child in children)]
    return order[::-1]


def plan(root: Node, edges: Sequence[GradientEdge]) -> list[Node] | None:
    """`sort_nodes`, or None if the engine is the better way.

    Unless there are convolutions, every node needs a rule. No node may lack an attribute that its
    rule reads.
    """
    order = sort_nodes(root, edges)
    classes = {node.name(): type(node) for node in order}
    if not all(RULES[name].supports(classes[name]) for name in classes.keys() & RULES.keys()):
        return None
    unruled = classes.keys() - RULES.keys()
    if not all(map(_GENERATED.fullmatch, unruled)) or (
        unruled and "ConvolutionBackward0" not in classes
    ):
        return None
    return order


def gradients(
    start: GradientEdge, order: Sequence[Node], edges: Sequence[GradientEdge], cotangents: Tensor
) -> list[Tensor | None]:
    """At each edge [R, *shape], from cotangents [R, *shape] at `start`; None where none arrives."""
    wanted, R = {(edge.node, edge.output_nr) for edge in edges}, len(cotangents)
    arrived = {(start.node, start.output_nr): cotangents}
    spare: set[tuple[Node, int]] = set()  # gradients that nothing else refers to
    for node in order:
        slots = [(node, slot) for slot in range(len(node._input_metadata))]
        grads = [arrived.get(at) if at in wanted else arrived.pop(at, None) for at in slots]
        if all(g is None for g in grads):
            continue
        rule, first = RULES.get(node.name()), grads[0]
        found, fresh = None, False
        # A formula covers a node's first output only.
        if rule and first is not None and all(g is None for g in grads[1:]):
            if rule.formula is _relu and slots[0] in spare and slots[0] not in wanted:
                rule = rule._replace(formula=_relu_in_place)
            found = rule(node, first)
            fresh = found is not None and rule.formula in _FRESH and not torch.is_grad_enabled()
        found = found or _one_by_one(node, grads, R)
        for (child, slot), g in zip(node.next_functions, found, strict=False):
            if child is None or g is None:
                continue
            # As the engine does, undo an operand's broadcasting and promotion.
            operand = child._input_metadata[slot]
            if list(g.shape[1:]) != (shape := list(operand.shape)):
                g = g.sum_to_size(R, *[1] * (g.ndim - 1 - len(shape)), *shape).reshape(R, *shape)
            g = g.to(operand.dtype)
            if (at := (child, slot)) in arrived:
                g = g.add_(arrived[at]) if fresh else g + arrived[at]
            if fresh or (at in arrived and not torch.is_grad_enabled()):
                spare.add(at)
            arrived[at] = g
    return [arrived.get((edge.node, edge.output_nr)) for edge in edges]
