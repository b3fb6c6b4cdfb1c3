"""A batch's curvature as laplace-torch adds it up: in the model's dtype, and not decomposed.

`curvature.moments` takes the same sums in float64, which would only slow a result that is rounded.
"""

from functools import reduce

import torch
from torch import Tensor

from ..._utils.inputs import check_finite
from ...curvature.base import Passes
from ...linearize import Jacobian, Linearizer
from ...linearize.factors.terms import Bias, Outer, Patches


def diagonal(passes: Passes, _: Linearizer) -> Tensor:
    """Σ J², [P]."""
    parts = (torch.cat([j.term(k).squared_sum() for k in j.sizes]) for j in passes(formed=False))
    check_finite(total := reduce(Tensor.add_, parts), "the model's gradients")
    return total


def _gram(rows: Tensor) -> Tensor:
    rows = rows.flatten(0, -2)
    return rows.T @ rows


def _sums(
    jacobian: Jacobian, name: str, parameter: Tensor, shared: dict[int, Tensor]
) -> list[tuple[list[Tensor], int]]:
    """For each use: [Σ ggᵀ] of a vector, or [Σ ggᵀ, Σ aaᵀ] of a weight and the rows of its a."""

    def outputs(bias: Bias) -> Tensor:
        if id(g := bias.g) not in shared:  # a layer's weight and bias have one g
            shared[id(g)] = bias.output_moments()[0].to(g) if bias.channels_first else _gram(g)
        return shared[id(g)]

    terms = jacobian.blocks[name]
    if parameter.ndim == 1:
        if len(biases := [term for term in terms if isinstance(term, Bias)]) < len(terms):
            return [([_gram(jacobian.block(name))], 0)]
        return [([outputs(bias)], 0) for bias in biases]
    sums = []
    for term in terms:
        if (
            not isinstance(term, Outer | Patches)
            or term.groups > 1
            or term.sizes[2] != parameter.shape[term.transposed]
        ):
            raise ValueError(
                f"{name!r} has no pair of Kronecker factors, which laplace-torch needs; freeze "
                'it, use "diag" structure, or use pylla.Laplace'
            )
        A = _gram(term.a) if isinstance(term, Outer) else term.input_moments()[0].to(term.a)
        pair = [outputs(term.bias()), A]
        sums.append((pair[::-1] if term.transposed else pair, len(term.a) * term.sizes[0]))
    return sums


def kronecker(passes: Passes, network: Linearizer, share: float, tilt: float) -> list[list[Tensor]]:
    """[G] for each vector and [tilt · G, share · A / tilt] for each weight, as `Kronecker` has G
    and A. A vector that is no layer's bias gets its exact block."""
    totals: dict[str, tuple[list[Tensor], int]] = {}
    for jacobian in passes(formed=False):
        shared: dict[int, Tensor] = {}
        for name, parameter in network.parameters.items():
            for sums, rows in _sums(jacobian, name, parameter, shared):
                if name in totals:
                    sums, rows = [*map(torch.add, totals[name][0], sums)], totals[name][1] + rows
                totals[name] = sums, rows
    factors = []
    for name, p in network.parameters.items():
        if name in totals:
            (G, *A), rows = totals[name]
            factors.append([G * tilt, A[0].mul_(share / rows / tilt)] if A else [G])
        else:  # the batch does not use it
            factors.append([p.new_zeros(size, size) for size in (len(p), p[0].numel())[: p.ndim]])
    check_finite(torch.cat([G.diagonal() for G, *_ in factors]), "the model's gradients")
    return factors
