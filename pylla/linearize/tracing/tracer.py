"""Watching a forward pass for the operations that consume each parameter.

An operation with a rule runs on its parameters detached, and gradients are later taken at its
output. Any path that autograd still has to a parameter is therefore a use that no rule knows,
however it was made: a function of the weight, a custom function, TorchScript.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..._utils.inputs import tensors_in
from ..factors.terms import Term
from ..model.attention import run_attention_without_dispatch
from ..model.upcaster import Upcaster
from ..model.upcasts import upcast
from .op_signature import step
from .rules import BROADCASTS, EXPANDS, RULES, Recipe, summed_terms
from .taint import Flow
from .views import lift

# With no data among their operands, these may still give each example a copy of a weight.
_SPREADING = {*EXPANDS, F.embedding}


class Weight(NamedTuple):
    """An operand that is a parameter, a view of one, or a function of one alone."""

    name: str
    parameter: Tensor
    view: Tensor


class Use(NamedTuple):
    """One call of an operation with a rule, whose output has `shape` and its gradient at `edge`."""

    recipe: Recipe
    weight: Weight | None
    bias: Weight | None
    a: Tensor | None
    edge: GradientEdge
    shape: torch.Size

    @property
    def names(self) -> list[str]:
        return [part.name for part in (self.weight, self.bias) if part]

    @property
    def rows(self) -> int:
        return prod(self.shape[: self.recipe.row_axes])

    def terms(
        self, g: Tensor, examples: int, run: int, allows_half: bool
    ) -> Iterator[tuple[str, Term]]:
        """The terms for gradients g [C, ...], if row r is example r // run % N's.

        Half-precision factors are upcast, unless `allows_half` and no arithmetic is done on them.
        """

        def by_example(tensor: Tensor, rest: Sequence[int]) -> Tensor:  # -> [N, C, T, *rest]
            if self.rows == examples * run:
                return tensor.reshape(-1, examples, run, *rest).transpose(0, 1)
            return tensor.reshape(len(tensor), -1, examples, run, *rest).movedim(2, 0).flatten(2, 3)

        axes = self.recipe.row_axes
        is_direct = all(part.view is part.parameter for part in (self.weight, self.bias) if part)
        g = g if allows_half and is_direct and self.recipe.is_factored else upcast(g)
        a = self.a if self.a is None or self.a.dtype == g.dtype else upcast(self.a)
        a = None if a is None else by_example(a[None], a.shape[axes:]).squeeze(1)
        both = self.recipe.terms(a, by_example(g, self.shape[axes:]))
        for part, terms in zip((self.weight, self.bias), both, strict=True):
            yield from ((part.name, lift(t, part.parameter, part.view)) for t in terms if part)


def _execute(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


class Watcher(TorchFunctionMode):
    """
    Attributes:
        hidden: The parameters used where autograd does not record.
        kept, largest: The elements of all the results in the graph, and of the largest result.
        result_dtypes: Those of the operations' results.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        flow: Flow,
        differentiable: bool,
        upcaster: Upcaster | None,
    ) -> None:
        self._upcaster, self._execute = upcaster, upcaster.execute if upcaster else _execute
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.flow, self.differentiable = flow, differentiable
        self.uses: list[Use] = []
        self.operations: list[Any] = []
        self.hidden: set[str] = set()
        self.result_dtypes: set[torch.dtype] = set()
        self.kept = self.largest = 0
        # Embeddings' outputs, by id, with their versions: they may yet be broadcast over the batch.
        self._lookups: dict[int, tuple[Tensor, int, Use]] = {}
        # Functions of one parameter and of nothing else, likewise.
        self._derived: dict[int, tuple[Weight, int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return run_attention_without_dispatch(*args, **kwargs)
        operands = (*args, *kwargs.values())
        if self._upcaster:
            self._upcaster.observe(func, operands)
        result = self._run(func, args, kwargs, operands)
        self.operations.append(step(func, operands, result))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and not any(first is operand for operand in args[:1]):
            size = 0 if first._is_view() and func not in RULES else first.numel()
            self.kept += size * first.requires_grad
            self.largest = max(self.largest, size)
            self.result_dtypes.add(first.dtype)
        table = func is F.embedding and any(isinstance(v, nn.Parameter) for v in operands)
        self.flow.note(func, operands, result, table)
        return result

    def _weight(self, value: Any) -> Weight | None:
        if not isinstance(value, Tensor):
            return None
        if name := self.names.get(id(value)):
            return Weight(name, value, value)
        if (base := value._base) is not None and id(base) in self.names and value.grad_fn:
            return Weight(self.names[id(base)], base, value)
        derived, version = self._derived.get(id(value), (None, 0))
        return derived if derived and version == value._version else None

    def _only_weight(self, operands: Sequence[Any]) -> Weight | None:
        """A parameter that the operands are made of, but for numbers and fixed indices."""
        found = None
        for tensor in tensors_in(operands):
            if tensor.is_floating_point() or self.flow.derives(tensor):
                weight = self._weight(tensor)
                if not weight or (found and found.name != weight.name):
                    return None
                found = weight
        return found

    def _run(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Any]
    ) -> Any:
        if not torch.is_grad_enabled():
            # Forward mode is off only within an autograd.Function, not under a plain no_grad.
            if not torch._C._is_fwd_grad_enabled():
                self.hidden.update(self.names[id(v)] for v in operands if id(v) in self.names)
        elif func not in _SPREADING and (weight := self._only_weight(operands)):
            result = self._execute(func, args, kwargs)
            for part in tensors_in([result]):
                if part.grad_fn and part.is_floating_point():
                    self._derived[id(part)] = weight._replace(view=part), part._version
            return result
        elif func in RULES:
            if any(map(self._weight, operands)) and (recipe := RULES[func](func, *args, **kwargs)):
                return self._record(recipe, func, args, kwargs)
        elif func in BROADCASTS:
            if any(self._weight(value) or self._lookup(value) for value in args):
                shape = torch.broadcast_shapes(*(v.shape for v in args if isinstance(v, Tensor)))
                kept = args[: func.__name__.endswith("_") and not func.__name__.endswith("__")]
                args = (*kept, *(self._spread(value, shape) for value in args[len(kept) :]))
        elif func in EXPANDS:
            if self._weight(args[0]) or self._lookup(args[0]):
                whole = func(args[0].detach(), *args[1:], **kwargs).shape
                if (spread := self._spread(args[0], whole)) is not args[0]:
                    return spread.clone()
        elif func is F.scaled_dot_product_attention and self.differentiable:
            with sdpa_kernel(SDPBackend.MATH):  # the fused forms have no second derivative
                return self._execute(func, args, kwargs)
        return self._execute(func, args, kwargs)

    def _record(
        self, recipe: Recipe, func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        weight, bias = self._weight(recipe.weight), self._weight(recipe.bias)
        if not weight and not bias:
            return self._execute(func, args, kwargs)

        def cut(value: Any) -> Any:
            mine = (weight and value is recipe.weight) or (bias and value is recipe.bias)
            return value.detach() if mine else value

        output = self._execute(func, [*map(cut, args)], {k: cut(v) for k, v in kwargs.items()})
        if not output.numel():
            return output
        # A model that overwrote a later would fail in the agreement probe's backward pass.
        with self._upcaster or nullcontext():
            a = recipe.a() if weight else None
        a = None if a is None else self._upcast(a)
        if a is not None and not self.differentiable:
            a = a.detach()
        # An edge stays put under an in-place activation, unless it is a view's or a leaf's.
        tapped = output if output._base is None else output._base
        plain = tapped is output or (
            output.is_contiguous() and tapped.is_contiguous() and tapped.numel() == output.numel()
        )
        if not output.requires_grad or not plain:
            tapped = output.requires_grad_()
            output = output.clone()
        self.uses.append(Use(recipe, weight, bias, a, get_gradient_edge(tapped), output.shape))
        if func is F.embedding:
            self._lookups[id(output)] = output, output._version, self.uses[-1]
        return output

    def _upcast(self, tensor: Tensor) -> Tensor:
        return self._upcaster.upcast(tensor) if self._upcaster else tensor

    def _lookup(self, value: Any) -> Use | None:
        """The use of an embedding whose output, or whole rows of it, `value` still is."""
        if not self._lookups or not isinstance(value, Tensor) or not value.ndim:
            return None
        if not (found := self._lookups.get(id(value if value._base is None else value._base))):
            return None
        (_, version, use), D = found, found[2].shape[-1]
        whole = (value.shape[-1], value.stride(-1)) == (D, 1) and not any(
            stride % D for stride in (value.storage_offset(), *value.stride()[:-1])
        )
        return use if whole and value._version == version and value.grad_fn else None

    def _spread(self, value: Any, shape: Sequence[int]) -> Any:
        """An operand, broadcast to `shape` beforehand so that each example has its own gradient."""
        weight, lookup = self._weight(value), self._lookup(value)
        if not (weight or lookup) or not prod(shape):
            return value
        own = (1,) * (len(shape) - value.ndim) + tuple(value.shape)
        if any(size not in (1, whole) for size, whole in zip(own, shape, strict=True)):
            return value
        rows = [axis for axis, size in enumerate(own) if size == 1]
        ids = None
        if lookup and lookup.a is not None and value.numel() < prod(shape) and shape[-1] == own[-1]:
            D, offset = own[-1], int(value.storage_offset())
            steps = [stride // D for stride in value.stride()[:-1]]
            ids = lookup.a.flatten().clone().as_strided(value.shape[:-1], steps, offset // D)
            ids, rows, weight = ids.expand(shape[:-1]), list(range(len(shape) - 1)), lookup.weight
            recipe = lookup.recipe._replace(row_axes=len(rows))
        elif weight and rows:
            recipe = Recipe(value, None, len(rows), lambda: None, summed_terms)
        else:
            return value
        order = [*rows, *(axis for axis in range(len(shape)) if axis not in rows)]
        tapped = self._upcast(value.detach()).expand(shape).permute(order).requires_grad_()
        self.uses.append(Use(recipe, weight, None, ids, get_gradient_edge(tapped), tapped.shape))
        return tapped.permute([order.index(axis) for axis in range(len(shape))])
