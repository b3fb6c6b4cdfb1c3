from abc import abstractmethod
from dataclasses import dataclass
from math import log, pi

import torch
from torch import Tensor

from .._utils.checks import require
from .._utils.cotangents import Projection
from .._utils.inputs import check_finite
from .._utils.transfer import send_tensor
from .base import Likelihood, check_length, checked_vector


@dataclass(eq=False)
class NormalLikelihood(Likelihood):
    """Independent Gaussian targets, [N, K], or [N] for one output."""

    is_gaussian = predicts_moments = True
    links = ("probit", "mc", "bridge", "bridge_norm")  # none of which it needs

    @abstractmethod
    def split(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' mean, and their variance at σ = 1."""

    def targets(self, f: Tensor, y: Tensor) -> Tensor:
        shape = len(f), f.shape[1] // (1 + self.paired)
        if y.shape != shape and (*y.shape, 1) != shape:
            raise ValueError(
                f"regression targets must have the outputs' shape {list(shape)}, "
                f"got {list(y.shape)}"
            )
        check_finite(y, "the targets")
        return send_tensor(y, f.device, torch.float64).reshape(shape)

    def hessian_factor(self, f: Tensor, y: Tensor) -> Projection:
        mean, variance = self.split(f)
        return Projection(variance.double().rsqrt().expand_as(mean))

    def inverse_link(self, f: Tensor) -> Tensor:
        return f

    def log_predictive(self, f: Tensor, variance: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        mean, unit = self.split(f)
        total = variance + unit * noise.square()
        return -0.5 * ((y - mean).square() / total + (2 * pi * total).log()).sum(-1)

    def log_tilted(
        self, f: Tensor, variance: Tensor, y: Tensor, noise: Tensor, alpha: float
    ) -> Tensor:
        """(1/α) log E[p(y | f)^α] [N] given variances [N, K]; at α = 0, its limit E[log p]."""
        if alpha == 1:
            return self.log_predictive(f, variance, y, noise)
        mean, unit = self.split(f)
        scatter = unit * noise.square()
        spread = (alpha * variance / scatter).log1p() / alpha if alpha else variance / scatter
        fit = (y - mean).square() / (scatter + alpha * variance)
        return -0.5 * (fit + spread + (2 * pi * scatter).log()).sum(-1)


@dataclass(eq=False, kw_only=True)
class GaussianLikelihood(NormalLikelihood):
    """y ~ N(f, σ²I), with the posterior's σ.

    Attributes:
        sigma_noise: A known standard deviation for each output, in place of that σ.
    """

    name = "regression"
    sigma_noise: Tensor | None = None

    def __post_init__(self) -> None:
        self.sigma_noise = checked_vector("sigma_noise", self.sigma_noise, positive=True)

    @property
    def has_noise(self) -> bool:
        return self.sigma_noise is None

    def split(self, f: Tensor) -> tuple[Tensor, Tensor]:
        if self.sigma_noise is None:
            return f, f.new_ones(())
        return f, send_tensor(self.sigma_noise, f.device, f.dtype).square()

    def targets(self, f: Tensor, y: Tensor) -> Tensor:
        check_length("sigma_noise", self.sigma_noise, f.shape[1])
        return super().targets(f, y)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        return 0.5 * ((y - f).square() / self.split(f)[1]).sum(-1)

    def log_likelihood(self, loss: Tensor, rows: int, outputs: int, noise: Tensor) -> Tensor:
        scale = noise if self.sigma_noise is None else send_tensor(self.sigma_noise, noise.device)
        return -loss / noise.square() - rows * outputs * (scale.log().mean() + 0.5 * log(2 * pi))


@dataclass(eq=False)
class HeteroscedasticGaussianLikelihood(NormalLikelihood):
    """y ~ N(mean(x), variance(x)), the model returning the pair, or the two joined as [N, 2K].

    Only the mean is linearised; the variance stays at its trained value.

    Attributes:
        eps: The least variance, as in `nn.GaussianNLLLoss`.
        full: That criterion's option. The log-likelihood includes the constant either way.
    """

    name = "heteroscedastic_gaussian"
    paired = True
    eps: float = 1e-6
    full: bool = False

    def __post_init__(self) -> None:
        if not self.eps > 0:
            raise ValueError(f"eps must be positive, got {self.eps}")

    def split(self, f: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = f.chunk(2, -1)
        require(~(variance < 0).any(), "the model gave a negative variance; is it a log-variance?")
        return mean, variance.clamp(min=self.eps)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        mean, variance = self.split(f)
        return 0.5 * ((y - mean).square() / variance + variance.log()).sum(-1)

    def log_likelihood(self, loss: Tensor, rows: int, outputs: int, noise: Tensor) -> Tensor:
        return -loss - 0.5 * rows * outputs * log(2 * pi)
