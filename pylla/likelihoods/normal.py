"""Draws from the Gaussian over a model's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils import checks
from .._utils.transfer import send_tensor


def get_draw_device(generator: torch.Generator | None, device: torch.device) -> torch.device:
    """Where to draw numbers that are needed on `device`: there, unless `generator` is elsewhere."""
    return device if generator is None or generator.device.type == device.type else generator.device


def draw_noise(
    shape: Sequence[int],
    generator: torch.Generator | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Standard normal noise on `device`, from a generator on any device."""
    source = get_draw_device(generator, device)
    return send_tensor(torch.randn(shape, generator=generator, dtype=dtype, device=source), device)


def compute_root(mean: Tensor, spread: Tensor) -> Tensor:
    """Standard deviations, for variances shaped as `mean` [..., D]. For a covariance [..., D, D],
    singular or not, R with RRᵀ equal to it. No jitter is added."""
    if spread.ndim == mean.ndim:
        return spread.sqrt()
    root, failed = torch.linalg.cholesky_ex(spread)
    if not checks.read_condition(failed.any()):
        return root
    values, vectors = torch.linalg.eigh(spread)
    return vectors * values.clamp(min=torch.finfo(values.dtype).tiny).sqrt()[..., None, :]


def draw_from_root(
    mean: Tensor, root: Tensor, count: int, generator: torch.Generator | None
) -> Tensor:
    """Draws [S, ..., D] given the mean [..., D] and the result of `compute_root`."""
    noise = draw_noise((*mean.shape, count), generator, root.dtype, root.device)
    deviations = root[..., None] * noise if root.ndim == mean.ndim else root @ noise
    return mean + deviations.movedim(-1, 0)


def draw(mean: Tensor, spread: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Draws [S, ..., D] given the mean [..., D] and variances [..., D] or a covariance."""
    return draw_from_root(mean, compute_root(mean, spread), count, generator)
