"""The whole curvature, as a P × P matrix."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor

from .._utils.memory import check_fits
from ..distributed.communicator import ALONE, Ranks
from ..kernels import Segment
from ..kernels.outer_sum import outer_sum
from ..linearize import Jacobian, Linearizer
from ..linearize.factors.terms import Outer
from .base import Curvature, Extent, Passes, Scale, condition, inner
from .dense import DenseSolver


def gram(jacobian: Jacobian) -> Tensor:
    """Σ JᵀJ [P, P], in float64."""
    inputs, gradients, segments = [jacobian.outputs.new_empty(len(jacobian), 0)], [], []
    for name, size in jacobian.sizes.items():
        term = jacobian.term(name)
        if isinstance(term, Outer) and term.is_flat and not term.transposed:
            inputs.append(term.a[:, 0])
            gradients.append(term.g[:, :, 0])
            segments.append(Segment(*term.sizes))
        else:
            gradients.append(term.dense())
            segments.append(Segment(1, 0, size))
    return outer_sum(torch.cat(inputs, 1), torch.cat(gradients, 2), segments)


class Full(DenseSolver, Curvature):
    merges = True

    @classmethod
    def fit(
        cls,
        passes: Passes,
        network: Linearizer,
        earlier: Self | None,
        ranks: Ranks = ALONE,
        **_: Any,
    ) -> Self:
        P = sum(network.sizes.values())
        what = f"full structure over {P:,} weights"
        remedy = 'use "kron", "diag" or "lowrank" structure, or fewer weights'
        check_fits(24 * P**2, network.device, what, remedy, (P, "weights", 2))
        total = None if earlier is None or ranks.index else earlier.matrix
        for jacobian in passes():
            total = gram(jacobian) if total is None else gram(jacobian).add_(total)
        if total is None:
            total = torch.zeros(P, P, dtype=torch.float64, device=network.device)
        elif earlier is not None and total is earlier.matrix:
            total = total.clone()
        ranks.add(total)
        return cls(total)

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        return cls(reduce(torch.add, (part.matrix for part in parts)))

    def covariance(self, jacobian: Jacobian, scale: Scale, extent: Extent) -> Tensor:
        chol = self.cholesky(scale, jacobian.outputs.dtype, exact=extent == "joint")
        rows = jacobian.dense().to(chol.dtype)
        N, C, _ = rows.shape
        shape = {"variance": (N, C), "marginal": (N, C, C), "joint": (N, C, N, C)}[extent]
        return condition(chol, rows, rows.new_zeros(shape)).double() / -scale.gain

    def covariances(
        self, jacobian: Jacobian, scales: Iterable[Scale], extent: Extent
    ) -> Iterator[Tensor]:
        values, vectors = self._eigenbasis
        rows = jacobian.dense().double() @ vectors
        return (inner(rows * (s.gain * values + s.prior).rsqrt(), extent) for s in scales)

    def colour(self, noise: Tensor, scale: Scale) -> Tensor:
        chol = self.cholesky(scale, torch.float64)
        return torch.linalg.solve_triangular(chol, noise, upper=False, left=False) / scale.gain**0.5

    def quadratic(self, v: Tensor, scale: Scale) -> Tensor:
        return scale.gain * (v @ self.matrix @ v) + scale.diagonal() @ v.square()
