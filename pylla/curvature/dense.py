"""What a dense Gram matrix gives, be it the GGN JᵀJ or the kernel JJᵀ."""

from functools import cached_property

import torch
from torch import Tensor

from .._utils.inputs import check_finite
from .base import RESOLUTION, ByScale, Scale, Solver, create_resolution_error, gram_eigh

# Rounding by ε in H, in its factorisation, or in a prediction's products and solve, moves a
# variance by at most about ε · tr(gain · H / δ) of itself.
_FLOAT32_TRACE = 1e-3 / torch.finfo(torch.float32).eps


class DenseSolver(Solver):
    def __init__(self, matrix: Tensor) -> None:
        check_finite(matrix.diagonal(), "the model's gradients")
        self.matrix, self.width = matrix, len(matrix)
        self._factor, self._narrow_factor = (
            ByScale[tuple[Tensor, float]](),
            ByScale[Tensor | None](),
        )

    def _ridge(self, scale: Scale) -> Tensor:
        return (scale.prior if len(scale.prior) == 1 else scale.diagonal()) / scale.gain

    def _factorise(self, scale: Scale, dtype: torch.dtype = torch.float64) -> Tensor:
        chol = self.matrix.to(dtype, copy=True).mT  # column-major, so that LAPACK works in place
        chol.diagonal().add_(self._ridge(scale))
        failed = torch.empty((), dtype=torch.int32, device=chol.device)
        torch.linalg.cholesky_ex(chol, out=(chol, failed))
        chol.diagonal().masked_fill_(failed != 0, 0)
        return chol

    def _factorise_in_float64(self, scale: Scale) -> tuple[Tensor, float]:
        """The factor, and the least ratio of a pivot to its diagonal entry."""
        chol = self._factorise(scale)
        ratios = chol.diagonal().square() / (self.matrix.diagonal() + self._ridge(scale))
        return chol, ratios.min().item()

    def _factorise_in_float32(self, scale: Scale) -> Tensor | None:
        """None unless the trace bounds the error of predictions."""
        is_accurate = (self.matrix.diagonal() / self._ridge(scale)).sum() < _FLOAT32_TRACE
        return self._factorise(scale, torch.float32) if is_accurate else None

    def cholesky(self, scale: Scale, dtype: torch.dtype, exact: bool = True) -> Tensor:
        """That of H + prior / gain, for a model of `dtype`. Unless `exact`, it is in float32
        where the model is, and a bound shows that predictions lose nothing that matters."""
        # On a GPU, a global flag can turn float32 products into TF32.
        narrow = not exact and dtype == torch.float32 and self.matrix.is_cpu
        chol = self._narrow_factor.get(scale, self._factorise_in_float32) if narrow else None
        if chol is not None:
            return chol
        chol, least_ratio = self._factor.get(scale, self._factorise_in_float64)
        if least_ratio < RESOLUTION[dtype]:
            raise create_resolution_error(dtype)
        return chol

    @cached_property
    def _eigenvalues(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.linalg.eigvalsh(self.matrix).clamp(min=0)

    @cached_property
    def _eigenbasis(self) -> tuple[Tensor, Tensor]:
        return gram_eigh(self.matrix)

    def log_det_ratio(self, scale: Scale) -> Tensor:
        ridge = self._ridge(scale)
        if not ridge.requires_grad and "_eigenvalues" not in vars(self):
            chol = self.cholesky(scale, torch.float64)
        elif len(ridge) == 1:  # a tuning loop: one eigendecomposition serves every step
            return (self._eigenvalues / ridge).log1p().sum()
        else:
            chol = torch.linalg.cholesky(self.matrix + ridge.diag())
        return (chol.diagonal().square() / ridge).log().sum()
