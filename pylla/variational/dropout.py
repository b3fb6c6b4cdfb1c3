"""Weights θ (1 + √α ε) with standard normal ε, under the log-uniform prior.

Only matrices and convolution kernels get noise. Other parameters are trained as points.
"""

from functools import partial
from math import isfinite
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..likelihoods import LikelihoodLike
from ..linearize import Linearizer
from .base import VariationalPosterior
from .problem import Problem
from .training import Divergence, Family, State

# Molchanov et al. (2017) fit KL = k₁ sigmoid(−k₂ − k₃ log α) + ½ log(1 + 1/α), zero at α = ∞.
_K1, _K2, _K3 = 0.63576, 1.8732, 1.48695


def log_uniform_kl(log_alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Each weight's KL divergence, and its derivative in log α."""
    step, rate = (log_alpha * -_K3).sub_(_K2).sigmoid_(), log_alpha.sigmoid()
    value = rate.log().mul_(-0.5).add_(step, alpha=_K1)
    return value, rate.sub_(1).mul_(0.5).sub_(step.addcmul_(step, step, value=-1), alpha=_K1 * _K3)


def sparse_kl(mean: Tensor, log_scale: Tensor, noisy: Tensor, floor: Tensor) -> Divergence:
    """Over the weights where `noisy` is one, with α = scale² / (mean² + floor)."""
    square = floor.addcmul(mean, mean)
    value, slope = log_uniform_kl(square.log().neg_().add_(log_scale, alpha=2))
    by_scale = slope.mul_(noisy).mul_(2)
    return noisy @ value, (mean / square).mul_(by_scale).neg_(), by_scale


def _matrices(linearizer: Linearizer) -> Tensor:
    """For each parameter, one if it gets noise and zero if not."""
    flags = [parameter.ndim > 1 for parameter in linearizer.parameters.values()]
    if not any(flags):
        raise ValueError("dropout needs a weight matrix or a convolution kernel to put noise on")
    return torch.tensor(flags, dtype=linearizer.dtype, device=linearizer.device)


class GaussianDropout(VariationalPosterior):
    """One α = rate / (1 − rate) for each layer. Further arguments are `VariationalPosterior`'s.

    Args:
        rate: The dropout rate whose variance the noise has. By default the fit chooses it.
        adaptive: Learn each layer's rate from that start, up to one half (Kingma et al., 2015).
    """

    _kind = "GaussianDropout"
    _default_iterations = 200

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        sigma_noise: float | Tensor | None = None,
        rate: float | None = None,
        adaptive: bool = False,
        **options: Any,
    ) -> None:
        if rate is not None and not 0 < rate < (limit := 0.5 if adaptive else 1):
            raise ValueError(f"rate must lie strictly between 0 and {limit}, got {rate}")
        super().__init__(model, likelihood, sigma_noise, **options)
        self.rate, self.adaptive = None if rate is None else float(rate), bool(adaptive)

    def _family(self, problem: Problem) -> Family:
        flags = _matrices(problem.linearizer)
        noisy = problem.spread(flags)
        counts = flags.new_tensor([*problem.linearizer.sizes.values()])
        if self.rate is None:
            width = problem.choose_width(lambda w: w * noisy * problem.trained.abs())
        else:
            width = (self.rate / (1 - self.rate)) ** 0.5
        # An adaptive α is the sigmoid of its parameter, and so stays below one.
        start = torch.full_like(flags, width**2)

        def log_alpha(spread: Tensor) -> Tensor:
            return F.logsigmoid(spread) if self.adaptive else start.log()

        def kl(mean: Tensor, spread: Tensor) -> Divergence:
            value, slope = (flags * counts * part for part in log_uniform_kl(log_alpha(spread)))
            return value.sum(), torch.zeros_like(mean), slope * (-spread).sigmoid() * self.adaptive

        return Family(
            spread=start.logit(1e-12).clamp(max=4),
            scale=lambda mean, s: problem.spread(flags * (0.5 * log_alpha(s)).exp()) * mean.abs(),
            kl=kl,
            unit=min(width, 0.1) * problem.size,
            anchored=True,
        )

    @property
    def rates(self) -> dict[str, float]:
        """The fitted dropout rate of each parameter that has noise."""
        pairs = zip(
            self._by_name(self.mean).items(), self._by_name(self._scale).values(), strict=True
        )
        alphas = {name: (s.norm() / m.norm()).square() for (name, m), s in pairs if m.ndim > 1}
        return {name: (alpha / (1 + alpha)).item() for name, alpha in alphas.items()}

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"rate": self.rate, "adaptive": self.adaptive}


class SparseVariationalDropout(VariationalPosterior):
    """An unbounded α for each weight (Molchanov et al., 2017). A fit ends by pruning.

    Further arguments are `VariationalPosterior`'s. `mean_model()` is the pruned network.

    Args:
        threshold: A weight whose log α is above this gets mean and variance zero.
    """

    _kind = "SparseVariationalDropout"
    _default_iterations = 3000
    _settles = False  # more steps always prune more

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        sigma_noise: float | Tensor | None = None,
        threshold: float = 3.0,
        **options: Any,
    ) -> None:
        if not isfinite(threshold):
            raise ValueError(f"threshold must be a finite log α, got {threshold}")
        super().__init__(model, likelihood, sigma_noise, **options)
        self.threshold = float(threshold)

    def _family(self, problem: Problem) -> Family:
        if problem.validates:
            raise ValueError("val_loader has no meaning here: its best state would be the densest")
        noisy = problem.spread(_matrices(problem.linearizer))
        floor = (1e-6 * problem.size).square()

        # The variance is a parameter of its own, and not α: that keeps the noise out of the
        # gradient of the mean.
        return Family(
            spread=-0.5 * (problem.curvature + (0.1 * problem.size) ** -2).log(),
            scale=lambda _, log_scale: noisy * log_scale.exp(),
            kl=partial(sparse_kl, noisy=noisy, floor=floor),
            unit=problem.size,
            # Logits have a natural scale, but targets may be any distance from the start.
            least_unit=(lambda _: problem.size) if problem.likelihood.is_gaussian else None,
            warm_up=0.2,
        )

    def _finish(self, state: State) -> State:
        kept = state.scale.log() - state.mean.abs().log() <= self.threshold / 2
        return state._replace(mean=state.mean * kept, scale=state.scale * kept)

    @property
    def masks(self) -> dict[str, Tensor]:
        """For each matrix and kernel, which weights are kept."""
        scales = self._by_name(self.posterior_scale)
        return {name: scale > 0 for name, scale in scales.items() if scale.ndim > 1}

    @property
    def sparsity(self) -> float:
        """The share of the matrices' and kernels' weights that is pruned."""
        masks = self.masks.values()
        return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"threshold": self.threshold}
