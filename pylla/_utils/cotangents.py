"""The combinations of a model's outputs that are differentiated, without a C × C matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Projection:
    """Rows S [N, R, C] with SᵀS = diag(d) (I − uuᵀ) diag(d), for a unit vector u ≥ 0 or for none.

    Without u, S is diag(d). With it, S is the first C − 1 rows of H diag(d), where H = I − wwᵀ is
    the reflection that takes u to the last axis. Under the softmax, d = u = √p.
    """

    d: Tensor
    u: Tensor | None = None

    @property
    def rank(self) -> int:
        return self.d.shape[1] - (self.u is not None)

    @property
    def _mirror(self) -> Tensor:
        assert self.u is not None
        last = 1 + self.u[:, -1:]
        return torch.cat([self.u[:, :-1], last], 1) * last.rsqrt()

    def rows(self, which: slice = slice(None)) -> Tensor:
        """S[:, which]."""
        (N, C), (start, stop, _) = self.d.shape, which.indices(self.rank)
        if self.u is None:
            rows = self.d.new_zeros(N, stop - start, C)
        else:
            w = self._mirror
            rows = -w[:, start:stop, None] * (w * self.d)[:, None]
        rows.diagonal(start, 1, 2).add_(self.d[:, start:stop])
        return rows

    def __matmul__(self, x: Tensor) -> Tensor:
        """S x, for x [N, C, K]."""
        x = self.d.to(x.dtype)[..., None] * x
        if self.u is None:
            return x
        w = self._mirror.to(x.dtype)[..., None]
        return x[:, :-1] - w[:, :-1] * (w.mT @ x)

    def gram(self) -> Tensor:
        """Σ_n SᵀS [C, C], in float64."""
        gram = self.squares().sum(0).diag()
        if self.u is not None:
            v = self.d.double() * self.u
            gram -= (v.T @ v).fill_diagonal_(0)
        return gram

    def squares(self, basis: Tensor | None = None) -> Tensor:
        """The diagonal [N, C] of SᵀS, or of BᵀSᵀSB for a basis B, in float64."""
        d = self.d.double()
        basis = None if basis is None else basis.double()
        whole = d.square() if basis is None else d.square() @ basis.square()
        if self.u is None:
            return whole
        v = d * self.u if basis is None else (d * self.u) @ basis
        return (whole - v.square()).clamp(min=0)


Cotangents = Tensor | Projection


def rows_of(cotangents: Cotangents, which: slice = slice(None)) -> Tensor:
    return cotangents[:, which] if isinstance(cotangents, Tensor) else cotangents.rows(which)


class Along(NamedTuple):
    """R combinations of the outputs, to differentiate in place of the outputs themselves.

    Attributes:
        cotangents: Takes a chunk's outputs and which rows of all they are, and gives [rows, R, K].
        summed: Whether to add up an example's positions, which then have no rows of their own.
    """

    cotangents: Callable[[Tensor, slice], Cotangents]
    columns: int
    summed: bool = False
