"""The sums over the data from which Kronecker factors follow."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.memory import check_fits
from ..distributed.communicator import Ranks
from ..linearize import Jacobian, Linearizer
from ..linearize.factors.terms import Bias, Outer, Patches
from ..linearize.head import Head
from .base import Passes

# The most weights for which a parameter with no Kronecker form gets a dense block.
_DENSE_BLOCK = 1024


class Moments(NamedTuple):
    """Sums, in float64, from which a parameter's block follows.

    Attributes:
        outputs: G [groups, O, O]; or a whole block [1, p, p]; or a diagonal [p].
        inputs: Σ aaᵀ [groups, I, I] over `rows` rows, if the block is a Kronecker product.
        transposed: Whether that product is A ⊗ G, for a weight stored as [I, O].
    """

    outputs: Tensor
    inputs: Tensor | None = None
    rows: int = 0
    transposed: bool = False

    def clone(self) -> "Moments":
        inputs = None if self.inputs is None else self.inputs.clone()
        return self._replace(outputs=self.outputs.clone(), inputs=inputs)

    @property
    def kind(self) -> list[Any]:
        """Equal for moments that can be added."""
        return [list(self.outputs.shape), self.inputs is not None, self.transposed]

    @property
    def is_used(self) -> bool:
        return self.inputs is not None or bool(self.outputs.any())


class _Rerouted(Exception):
    """A parameter that had a Kronecker form in one chunk has none in another."""


def _add(total: Moments | None, other: Moments, name: str) -> Moments:
    """In place."""
    if total is None:
        return other.clone()
    if total.kind != other.kind:
        raise _Rerouted(name)
    total.outputs.add_(other.outputs)
    if total.inputs is not None and other.inputs is not None and other.rows:
        total.inputs.add_(other.inputs)
    return total._replace(rows=total.rows + other.rows)


def _chunk_moments(
    jacobian: Jacobian, name: str, unfactored: bool, shared: dict[Hashable, Tensor]
) -> Sequence[Moments]:
    """`shared` holds the chunk's sums: a weight and its bias share g, as q, k and v share a."""

    def once(factor: Tensor, compute: Callable[[], Tensor], *options: Any) -> Tensor:
        key = factor.data_ptr(), factor.shape, factor.stride(), *options
        if key not in shared:
            shared[key] = compute()
        return shared[key]

    def output_moments(bias: Bias, groups: int = 1) -> Tensor:
        # Layers whose outputs are added have one g, but may have their channels on different axes.
        return once(bias.by_channel(), partial(bias.output_moments, groups), groups)

    def factors(term: Outer | Patches, outputs: Tensor) -> Moments:
        if jacobian.continues:  # these inputs have been counted
            return Moments(outputs, outputs.new_zeros(()), 0, term.transposed)
        if isinstance(term, Patches):
            return Moments(outputs, term.input_moments(), len(term.a) * term.sizes[0])
        inputs = once(term.a, term.input_moments)
        return Moments(outputs, inputs, term.a.shape[:2].numel(), term.transposed)

    terms, size = jacobian.blocks[name], jacobian.sizes[name]
    if terms and isinstance(head := terms[0], Head) and (head.a is None or not unfactored):
        outputs = once(head.g, head.output_moments)
        return [
            Moments(outputs) if head.a is None else factors(Outer(head.g, head.a[:, None]), outputs)
        ]
    weights = [term for term in terms if isinstance(term, Outer | Patches)]
    biases = [term for term in terms if isinstance(term, Bias)]
    if len(weights) == len(terms) and not unfactored:
        return [factors(term, output_moments(term.bias(), term.groups)) for term in weights]
    if len(biases) == len(terms):
        return [Moments(output_moments(bias)) for bias in biases]
    if size > _DENSE_BLOCK:
        return [Moments(jacobian.term(name).squared_sum().double())]
    return [Moments(Bias(jacobian.block(name)[:, :, None]).output_moments())]


def _check_factors(name: str, I: int, O: int, device: torch.device) -> None:
    what, remedy = f"factorising the [{O:,}, {I:,}] weight {name}", 'use "diag" structure'
    check_fits(32 * (I * I + O * O), device, what, remedy, (max(I, O), "inputs or outputs", 2))


def _sums(
    passes: Passes, network: Linearizer, earlier: Mapping[str, Moments], unfactored: set[str]
) -> dict[str, Moments]:
    totals = {name: moments.clone() for name, moments in earlier.items()}
    for jacobian in passes(formed=False, heads=True):
        shared: dict[Hashable, Tensor] = {}
        for name, terms in jacobian.blocks.items():
            if terms and name not in totals and isinstance(terms[0], Outer | Patches | Head):
                _check_factors(name, *terms[0].sizes[1:], network.device)
            for moments in _chunk_moments(jacobian, name, name in unfactored, shared):
                totals[name] = _add(totals.get(name), moments, name)
    return totals


def _over_ranks(
    totals: dict[str, Moments], network: Linearizer, ranks: Ranks
) -> dict[str, Moments]:
    """Sums over the ranks, of which any may not have used a parameter."""
    outlines = ranks.gather(
        {k: (m.kind, m.rows, getattr(m.inputs, "shape", None)) for k, m in totals.items()}
    )
    zeros, sums = partial(torch.zeros, dtype=torch.float64, device=network.device), {}
    found = {k: [each[k] for each in outlines if k in each] for k in network.sizes}
    if mixed := [k for k, uses in found.items() if any(use[0] != uses[0][0] for use in uses)]:
        raise _Rerouted(*mixed)
    for name, uses in found.items():
        if uses:
            (shape, factored, transposed), _, inputs = uses[0]
            own = totals.get(name) or Moments(zeros(shape), zeros(inputs) if factored else None)
            sums[name] = own._replace(rows=sum(use[1] for use in uses), transposed=transposed)
    ranks.add(*(t for m in sums.values() for t in (m.outputs, m.inputs) if t is not None))
    return sums


def accumulate(
    passes: Passes, network: Linearizer, earlier: Mapping[str, Moments], ranks: Ranks
) -> dict[str, Moments]:
    """The moments of the parameters that the data use, plus `earlier`."""
    unfactored = {name for name, moments in earlier.items() if moments.inputs is None}
    tried: set[str] = set()  # those that all ranks have taken unfactored

    def give_up_factors(names: Sequence[str], before: set[str]) -> None:
        for name in names:
            if name in before or name in earlier:
                raise ValueError(
                    f"the data use {name!r} in ways that share no Kronecker form; "
                    'use "diag" structure, or freeze it'
                ) from None
        before.update(names)
        unfactored.update(names)

    while True:  # a change of route is rare enough to start again
        try:
            totals = _sums(passes, network, earlier if ranks.index == 0 else {}, unfactored)
        except _Rerouted as error:
            give_up_factors(error.args, unfactored)
            continue
        try:
            return totals if ranks.size == 1 else _over_ranks(totals, network, ranks)
        except _Rerouted as error:
            give_up_factors(error.args, tried)


def added(parts: Sequence[Mapping[str, Moments]]) -> dict[str, Moments]:
    """The sums of several fits' moments, for the parameters that any of them used."""
    totals: dict[str, Moments] = {}
    try:
        for name, moments in (item for part in parts for item in part.items() if item[1].is_used):
            totals[name] = _add(totals.get(name), moments, name)
    except _Rerouted as error:
        raise ValueError(
            f"the posteriors' data use {error.args[0]!r} in ways that share no Kronecker form; "
            'fit them together with process_group, or use "diag" structure'
        ) from None
    return totals
