"""Warnings for data on another scale than the covariance function's.

Gradients vanish there, so an optimiser stops as if it had converged, with y put down to noise.
"""

import warnings

import torch
from torch import Tensor

from .functions import Covariance

_ROWS = 256
# Ratios of y's mean square to the prior variance. Above the first, optimisers can put all of y down
# to noise. Below the second, Adam is too slow to shrink the prior, and error bars stay wide.
_LARGE, _SMALL = 100, 1e-3
# A row that is less correlated than this tells under 1% of another's variance.
_APART = 0.1
# A function whose variance across the data is under this share of the noise's is as good as flat.
_FLAT = 1e-4
_REMEDY = "standardise the inputs, or set the kernel's lengthscale to their distances"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)  # past the check, `fit`, and the decorator of each


def _some(x: Tensor) -> Tensor:
    return x[:: -(-len(x) // _ROWS)]


@torch.no_grad()
def check_targets(covariance: Covariance, x: Tensor, residuals: Tensor, adam: bool = False) -> None:
    """Before a regression is trained."""
    if not any(parameter.requires_grad for parameter in covariance.parameters()):
        return
    ratio = residuals.square().mean() / covariance.diagonal(_some(x)).mean()
    if ratio > _LARGE or (adam and ratio < _SMALL):
        _warn(
            f"the targets' mean square is {ratio:.3g} times the prior variance, so the fit may "
            "take much of them for noise; standardise them, or set the mean and the kernel's scale"
        )


@torch.no_grad()
def check_inputs(covariance: Covariance, x: Tensor, basis: Tensor, noise: float) -> None:
    """After training, if there is a lengthscale. `noise` is 0 where a flat function is no fault."""
    if not any(getattr(module, "has_lengthscale", False) for module in covariance.modules()):
        return
    x = _some(x)
    others = torch.cdist(x, basis, p=1) > 0
    if not others.any():
        return
    cross, left, right = covariance(x, basis), covariance.diagonal(x), covariance.diagonal(basis)
    correlations = cross.abs() * left.rsqrt()[:, None] * right.rsqrt()
    if correlations.where(others, 0).amax(1).median() < _APART:
        _warn(
            "under the fitted covariance most rows are uncorrelated with all that the posterior "
            f"rests on, so predictions at new inputs are the prior's; {_REMEDY}"
        )
    elif (left[:, None] + right - 2 * cross).mean() < _FLAT * noise**2:
        _warn(f"the fitted function is flat; if the targets do depend on the inputs, {_REMEDY}")
