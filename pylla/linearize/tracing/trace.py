"""One forward pass, on record, and the gradients that it yields."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._utils import inputs
from ..._utils.inputs import Inputs
from ...kernels._op import HALF_DTYPES
from ..factors.terms import Term
from ..model.adapter import Interface
from ..model.precision import Switch
from ..model.upcaster import Upcaster
from ..model.upcasts import upcast
from . import batched_backward
from .taint import Flow
from .tracer import Watcher

_REARRANGES = re.compile(
    "(Unsafe)?View|Reshape|(Uns|S)queeze|Permute|T(ranspose|Backward)|Clone|ToCopy|Alias"
    "|Select|Slice|Index(Backward|Select)|Unbind|Split"
)


def nodes(root: Tensor) -> set[Any]:
    """Those of the autograd graph behind a tensor."""
    pending, seen = [root.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(child for child, _ in node.next_functions)
    return seen


class Trace:
    """The record of `model(x)`, with rules applied to `parameters`.

    Args:
        upcast_names: The half-precision parameters for which the pass has float32 leaves.

    Attributes:
        switch: Where the pass switched to float32.
        is_stale: Whether the pass changed the model's `PrecisionPolicy`, and so must be repeated.
        rounded_names: The half-precision parameters that need float32 leaves, since their
            gradients would come through autograd, and be rounded.
        outputs: [N, T·C], where T counts the output's `positions`.
        uses: The calls that a rule accounted for.
        strays: The parameters that also reach the output in some other way.
        by_data: Whether the data may have decided the order of rows.
        kept, largest: The elements of all the results in the graph, and of the largest result.
        program: Equal for two traces that did the same things, along the same axes.
        structure: Equal for two that did them to rows of the same shape.
    """

    def __init__(
        self,
        model: Interface,
        x: Inputs,
        parameters: Mapping[str, Tensor],
        differentiable: bool,
        channels_last: bool,
        upcast_names: Collection[str] = (),
    ) -> None:
        self._model, self.x, self.differentiable = model, x, differentiable
        self.precision, self.switch = model.precision, model.precision.trace_switch
        substitutes = {name: parameters[name] for name in upcast_names if name in parameters}

        def watch_model(x: Inputs, upcaster: Upcaster | None) -> tuple[Watcher, Tensor]:
            flow = Flow(inputs.tensors(x))
            with Watcher({**parameters, **substitutes}, flow, differentiable, upcaster) as watcher:
                outputs = model.compute_outputs(x)
            self.is_stale = self.precision.update(self.switch, upcaster, watcher.result_dtypes)
            return watcher, (upcaster.upcast if upcaster else upcast)(outputs)

        leaf_context = self.precision.substitute_leaves if substitutes else nullcontext
        with leaf_context(substitutes) as substitutes:
            copy = inputs.copy(x, channels_last)
            watcher, outputs = self.precision.run_pass(watch_model, copy, self.switch)
        self.outputs, self.positions = outputs.flatten(1), tuple(outputs.shape[1:-1])
        self.uses, self.by_data = watcher.uses, watcher.flow.by_data
        self.kept, self.largest, names = watcher.kept, watcher.largest, watcher.names
        leaves = {id(node.variable) for node in nodes(self.outputs) if hasattr(node, "variable")}
        self.strays = {names[leaf] for leaf in leaves if leaf in names}
        if hidden := watcher.hidden - self.strays:
            raise ValueError(
                f"autograd cannot reach the parameter {min(hidden)!r}: it is used within an "
                "autograd.Function that does not take it as an argument. Pass it to that, or "
                "freeze it with requires_grad_(False)"
            )
        self.rounded_names = self._find_rounded_names({**parameters, **substitutes})
        N, shape = len(outputs), inputs.row_shape(x)
        # An axis of one entry can hide a mix-up with the batch's.
        axes = (tuple(size == 1 for size in sizes) for sizes in shape)
        self.program = hash((*axes, *(tuple(use.names) for use in self.uses), *watcher.operations))
        sizes = [(use.rows / N, use.shape.numel() / N) for use in self.uses]
        self.structure = hash((self.program, shape, *sizes))

    def _find_rounded_names(self, parameters: Mapping[str, Tensor]) -> set[str]:
        if not self.precision.half_dtypes or self.switch is Switch.NEVER:
            return set()
        derived_names = {
            name
            for use in self.uses
            for name, parameter, view in filter(None, (use.weight, use.bias))
            if view is not parameter and view._base is not parameter
        }
        # A stray use may be a cast, which is the identity on a float32 leaf.
        return {k for k in derived_names | self.strays if parameters[k].dtype in HALF_DTYPES}

    @property
    def last_node_name(self) -> str | None:
        """That of the last autograd node that does more than rearrange or cast the outputs."""
        node = self.outputs.grad_fn
        while node and _REARRANGES.match(node.name()):
            node = node.next_functions[0][0]
        return node.name() if node else None

    @cached_property
    def results(self) -> Tensor:
        """The means, in a graph only if the inputs require gradients."""
        outputs = self.outputs if self.differentiable else self.outputs.detach()
        return self._model.correct_means(outputs, self.x, self.switch)

    def gradients(self, cotangent: Tensor, create_graph: bool = False) -> Sequence[Tensor | None]:
        """Back-propagate a cotangent [N, T·C] to each use; None where it does not reach."""
        if not self.uses or not self.outputs.requires_grad:
            return [None] * len(self.uses)
        with self.precision.configure_backward():
            return torch.autograd.grad(
                self.outputs,
                [use.edge for use in self.uses],
                cotangent,
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )

    @cached_property
    def _order(self) -> list[Any] | None:
        root = self.outputs.grad_fn
        return batched_backward.plan(root, [use.edge for use in self.uses]) if root else None

    @property
    def sweeps(self) -> bool:
        """Whether several cotangents take one pass."""
        return self._order is not None

    def batched(self, cotangents: Tensor) -> Sequence[Tensor | None]:
        """The same for R of them, [R, N, T·C], giving [R, ...]."""
        if len(cotangents) > 1 and self._order is not None:
            edges = [use.edge for use in self.uses]
            with torch.set_grad_enabled(self.differentiable), self.precision.configure_backward():
                start = get_gradient_edge(self.outputs)
                return batched_backward.gradients(start, self._order, edges, cotangents)
        passes = zip(*(self.gradients(u, self.differentiable) for u in cotangents), strict=True)
        return [
            None if found[0] is None else torch.stack(found) if found[1:] else found[0][None]
            for found in passes
        ]

    def terms(
        self, cotangents: Tensor, runs: Sequence[int], allows_half: bool = False
    ) -> Iterator[tuple[str, Term]]:
        """Every use's terms for cotangents [N, R, T·C], given how each lays out its rows."""
        for use, run, g in zip(
            self.uses, runs, self.batched(cotangents.transpose(0, 1)), strict=True
        ):
            if g is not None:
                yield from use.terms(g, cotangents.shape[0], run, allows_half)
