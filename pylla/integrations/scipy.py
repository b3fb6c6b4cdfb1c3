"""A network's Jacobian, tangent kernel and GGN as SciPy `LinearOperator`s.

Each is over the parameters that require gradients, flattened in the model's order. It holds the
Jacobian's factors as they were when it was made, so a product does not run the network.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Literal

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor, nn

from .._utils import inputs
from .._utils.arguments import check_float64_support
from .._utils.memory import check_fits
from ..data.batches import Data, Source
from ..data.observations import Root, observe
from ..likelihoods import LikelihoodLike, get_likelihood
from ..linearize import Convention, Inputs, Jacobian, Packed
from ..linearize.adapters import linearized

_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


def _hold(chunks: Iterable[Packed], dtype: torch.dtype | None) -> list[Jacobian]:
    """Each weight's block is kept factored or formed, as `Packed` finds cheaper."""
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
    held, nbytes = [], 0
    for chunk in chunks:
        inputs.check_finite(chunk.g, "the model's gradients")
        chunk = chunk.to(dtype or chunk.g.dtype)
        nbytes += chunk.nbytes
        check_fits(2 * nbytes, chunk.g.device, "holding the Jacobian's factors", "pass fewer rows")
        held.append(chunk.unpack())
    return held


class _Stacked(LinearOperator):
    """Chunks of a Jacobian, one below the other."""

    def __init__(self, chunks: list[Jacobian]) -> None:
        self._chunks, self._like = chunks, chunks[0].outputs
        self._heights = [chunk.shape[:2].numel() for chunk in chunks]
        super().__init__(_DTYPES[self._like.dtype], (sum(self._heights), chunks[0].shape[2]))

    def _apply(self, product: Callable[[Tensor], Tensor], columns: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(columns):
            return self._apply(product, columns.real) + 1j * self._apply(product, columns.imag)
        # torch takes neither a read-only array nor negative strides.
        rows = torch.from_numpy(np.require(columns.T, self.dtype, ["C", "W", "E"]))
        return product(rows.to(self._like.device)).cpu().numpy()

    def _push(self, v: Tensor) -> Tensor:
        return torch.cat([chunk.jvp(v).flatten(0, 1) for chunk in self._chunks])

    def _pull(self, u: Tensor) -> Tensor:
        pairs = zip(self._chunks, u.T.split(self._heights), strict=True)
        parts = (chunk.vjp(part.unflatten(0, chunk.shape[:2])) for chunk, part in pairs)
        return reduce(Tensor.add_, parts).T

    def _matmat(self, V: np.ndarray) -> np.ndarray:
        return self._apply(self._push, V)

    def _rmatmat(self, U: np.ndarray) -> np.ndarray:
        return self._apply(self._pull, U)

    def _rmatvec(self, u: np.ndarray) -> np.ndarray:
        return self._rmatmat(u.reshape(-1, 1))


def jacobian_operator(
    model: nn.Module, x: Inputs, *, dtype: torch.dtype | None = None
) -> LinearOperator:
    """J(x), [N·C, P]. Products are in `dtype`, by default the model's."""
    with linearized(model) as linearizer:
        return _Stacked(_hold(linearizer.packed(inputs.apply(Tensor.detach, x)), dtype))


def ntk_operator(
    model: nn.Module, x1: Inputs, x2: Inputs | None = None, *, dtype: torch.dtype | None = None
) -> LinearOperator:
    """J(x1) J(x2)ᵀ, [N₁·C, N₂·C], which is never formed. x2 defaults to x1."""
    left = jacobian_operator(model, x1, dtype=dtype)
    return left @ (left if x2 is None else jacobian_operator(model, x2, dtype=dtype)).H


def ggn_operator(
    model: nn.Module,
    likelihood: LikelihoodLike,
    data: Source,
    *,
    dtype: torch.dtype | None = None,
    class_axis: int | Literal["all"] | None = None,
    dict_key_y: str = "labels",
) -> LinearOperator:
    """Σ JᵀΛJ at unit noise, [P, P], over a loader's rows or a pair (x, y).

    `class_axis` and `dict_key_y` are `Laplace`'s.
    """
    likelihood, batches = get_likelihood(likelihood), Data(data, dict_key_y)
    convention = Convention(likelihood.paired, class_axis, dict_key_y)
    with linearized(model, convention=convention) as linearizer:
        check_float64_support(linearizer.device, "ggn_operator")
        chunks = observe(linearizer, likelihood, batches, 0, Root.of(likelihood), packed=True)
        root = _Stacked(_hold((chunk.jacobian for chunk in chunks), dtype))
    return root.H @ root
