import torch
from torch import Tensor


def cholesky(H: Tensor) -> Tensor:
    """The lower factor, or NaN if there is none: LAPACK leaves finite numbers where it stops."""
    chol, failed = torch.linalg.cholesky_ex(H)
    return chol * torch.where(failed == 0, 1.0, torch.nan)


def decoupled_kl(inner: Tensor) -> tuple[Tensor, Tensor]:
    identity = torch.eye(inner.shape[0], dtype=inner.dtype, device=inner.device)
    chol = cholesky(identity + inner)
    inverse = torch.linalg.solve_triangular(chol, identity, upper=False)
    kl = chol.diagonal().log().sum() + 0.5 * (inverse.square().sum() - inner.shape[0])
    return kl, chol.contiguous()
