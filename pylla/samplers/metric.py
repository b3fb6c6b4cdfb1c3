"""Mass matrices, as changes of coordinates under which the mass is the identity."""

from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class Metric(Protocol):
    """A root L of the inverse mass matrix LLᵀ, applied to the rows of [R, D].

    Samplers need nothing else of it, so a structured matrix need never be formed.
    """

    def velocity(self, momentum: Tensor) -> Tensor:
        """L p: how the position moves under a standard normal momentum."""

    def force(self, gradient: Tensor) -> Tensor:
        """Lᵀ g: how that momentum moves under the gradient."""


class Identity:
    def velocity(self, momentum: Tensor) -> Tensor:
        return momentum

    def force(self, gradient: Tensor) -> Tensor:
        return gradient


class Explicit:
    """An inverse mass matrix that is given by its diagonal [D] or in full [D, D]."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix = matrix.detach().to(torch.float64, copy=True)
        if matrix.ndim not in (1, 2) or len(matrix) != matrix.shape[-1] or not matrix.numel():
            raise ValueError(
                f"inverse_mass_matrix must be [D] or [D, D], got shape {list(matrix.shape)}"
            )
        diagonal = matrix if matrix.ndim == 1 else matrix.diagonal()
        if not (matrix.isfinite().all() and (diagonal > 0).all()):
            raise ValueError(
                f"inverse_mass_matrix must be finite, with a positive diagonal, got {matrix}"
            )
        self._exact = self._root = diagonal.sqrt()
        if matrix.ndim == 2:
            skew = ((matrix - matrix.mT).abs() / self._root / self._root[:, None]).max()
            self._root, failed = torch.linalg.cholesky_ex((matrix + matrix.mT) / 2)
            self._exact = self._root
            if failed or skew > 1e-2:
                fault = "positive definite" if failed else "symmetric"
                raise ValueError(
                    f"inverse_mass_matrix is not {fault}. Pass a covariance, formed in float64."
                )

    def root(self, like: Tensor) -> Tensor:
        root = self._root
        if root.dtype != like.dtype or root.device != like.device:
            root = self._root = self._exact.to(like).contiguous()
        if len(root) != like.shape[-1]:
            raise ValueError(
                f"inverse_mass_matrix has shape {list(root.shape)}, but the position has "
                f"{like.shape[-1]} entries"
            )
        return root

    def velocity(self, momentum: Tensor) -> Tensor:
        root = self.root(momentum)
        return momentum * root if root.ndim == 1 else momentum @ root.mT

    def force(self, gradient: Tensor) -> Tensor:
        root = self.root(gradient)
        return gradient * root if root.ndim == 1 else gradient @ root


# A word asks for that structure to be learned during the warm-up, and None is the identity.
InverseMass = Tensor | Metric | Literal["diagonal", "dense"] | None


def as_metric(matrix: Tensor | Metric | None) -> Metric:
    if matrix is None:
        return Identity()
    if isinstance(matrix, Tensor):
        return Explicit(matrix)
    if not isinstance(matrix, Metric):
        raise TypeError(
            f"inverse_mass_matrix must be a tensor [D] or [D, D], a Metric or None, got {matrix!r}"
        )
    return matrix
