"""The float64 algebra that the Gaussian processes share."""

from math import nan

import torch
from torch import Tensor

from .._utils import checks
from .base import RESOLUTION, Extent


def independent(outputs: list[Tensor], extent: Extent) -> Tensor:
    """The covariance of uncorrelated outputs, from each one's [N, 1] or [N, 1, N, 1]."""
    stacked = torch.cat(outputs, -1)
    if extent == "joint":
        return stacked[:, 0].diag_embed(dim1=1, dim2=3)
    return stacked if extent == "variance" else stacked.diag_embed()


def check_positive(left: Tensor, whole: Tensor) -> None:
    """Refuse variances or pivots that are negative, or mostly a subtraction's rounding error."""
    checks.require(
        (left >= RESOLUTION[torch.float64] * whole).all(),
        "the covariance function is not positive semi-definite, or the data shrink a prior "
        f"variance more than {1 / RESOLUTION[torch.float64]:.0e} times, which float64 cannot "
        "resolve. In regression, raise sigma_noise",
        FloatingPointError,
    )


def checked_cholesky(matrix: Tensor, ridge: Tensor | float) -> Tensor:
    """The lower factor of matrix + ridge · I, outside autograd."""
    chol = matrix.detach().clone().mT  # column-major, so that LAPACK works in place
    whole = chol.diagonal(0, -2, -1).add_(ridge).clone()
    failed = chol.new_empty(chol.shape[:-2], dtype=torch.int32)
    torch.linalg.cholesky_ex(chol, out=(chol, failed))
    check_positive(chol.diagonal(0, -2, -1).square().where(failed[..., None] == 0, nan), whole)
    return chol


def solve(chol: Tensor, v: Tensor) -> Tensor:
    """(RRᵀ)⁻¹ v. Unlike `torch.cholesky_solve`, this does not copy R."""
    half = torch.linalg.solve_triangular(chol, v, upper=False)
    return torch.linalg.solve_triangular(chol.mT, half, upper=True)
