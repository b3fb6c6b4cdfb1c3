"""What a posterior asks of a likelihood.

f is the model's outputs [N, C]. The first K of them are uncertain: all, unless the rest are
variances.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import log
from typing import ClassVar

import torch
from torch import Tensor

from .._utils.checks import require
from .._utils.cotangents import Projection


def checked_vector(name: str, value: Tensor | None, *, positive: bool = False) -> Tensor | None:
    """A private float64 copy of an option that has one entry for each output."""
    if value is None:
        return None
    vector = torch.as_tensor(value, dtype=torch.float64).detach().clone()
    if vector.ndim > 1 or not (vector.isfinite() & (vector > 0 if positive else vector >= 0)).all():
        sign = "positive" if positive else "non-negative"
        raise ValueError(f"{name} must be a vector of {sign}, finite numbers, got {value}")
    return vector.reshape(-1)


def check_length(name: str, vector: Tensor | None, *lengths: int) -> None:
    if vector is not None and len(vector) not in lengths:
        raise ValueError(f"{name} has {len(vector)} entries, but there are {lengths[0]} outputs")


def check_unit_interval(y: Tensor) -> None:
    require(((y >= 0) & (y <= 1)).all(), "targets that are probabilities must lie in [0, 1]")


@dataclass(eq=False)
class Likelihood(ABC):
    """An observation model: its loss, the root of its curvature, and its links."""

    name: ClassVar[str]
    # Whether y is Gaussian, so that every curvature is exact and rounding is not forgiven.
    is_gaussian: ClassVar[bool] = False
    # Whether a posterior predicts moments of the outputs, and not probabilities.
    predicts_moments: ClassVar[bool] = False
    # Whether the model gives K means and then K variances.
    paired: ClassVar[bool] = False
    links: ClassVar[tuple[str, ...]] = ("probit", "mc")

    REGRESSION: ClassVar["Likelihood"]
    CLASSIFICATION: ClassVar["Likelihood"]
    BERNOULLI: ClassVar["Likelihood"]
    REWARD_MODELING: ClassVar["Likelihood"]

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """Equal to its name, and to a likelihood of its kind with the same options."""
        if isinstance(other, str):
            return other == self.name
        return type(other) is type(self) and self._options() == other._options()

    def __hash__(self) -> int:
        return hash(self.name)

    def _options(self) -> list[object]:
        return [v.tolist() if isinstance(v, Tensor) else v for v in vars(self).values()]

    @property
    def has_noise(self) -> bool:
        """Whether a posterior's σ applies. It divides the Hessian by σ²."""
        return False

    @abstractmethod
    def targets(self, f: Tensor, y: Tensor) -> Tensor:
        """y, checked against f's shape, on its device and as the other methods take it."""

    @abstractmethod
    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        """Each example's −log p(y | f) at unit noise, less constants. f may be [S, N, C]."""

    @abstractmethod
    def hessian_factor(self, f: Tensor, y: Tensor) -> Projection:
        """Rows S [N, R, K] with SᵀS the Hessian of `loss`, in N·K numbers."""

    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        """The same as a plain tensor."""
        return self.hessian_factor(f, y).rows()

    @abstractmethod
    def log_predictive(self, f: Tensor, variance: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        """log E[p(y | f)] [..., N] given variances [..., N, K], exactly or by the probit."""

    @abstractmethod
    def inverse_link(self, f: Tensor) -> Tensor:
        """The mean of y, from the K uncertain outputs."""

    def check_outputs(self, f: Tensor) -> None:  # noqa: B027
        """Refuse outputs that are plainly not this likelihood's."""

    def link(self, mean: Tensor) -> Tensor:
        """Outputs whose `inverse_link` is `mean`."""
        return mean

    def rank(self, outputs: int) -> int:
        """R, given K."""
        return outputs

    def observed(self, y: Tensor) -> Tensor | None:
        """Which rows, or positions, count; None if all do."""
        return None

    def anchors(self, f: Tensor, y: Tensor | None) -> Tensor:
        """For each example, the output [N] that an inducing point placed on it should carry."""
        return torch.arange(len(f), device=f.device) % (f.shape[1] // (1 + self.paired))

    def classes(self, y: Tensor) -> Tensor:
        """Each row's class [N], for balanced sampling."""
        raise ValueError(f"balanced sampling needs classes, which {self.name} does not have")

    def log_likelihood(self, loss: Tensor, rows: int, outputs: int, noise: Tensor) -> Tensor:
        """log p(y | f) of a data set with K outputs, from its summed loss."""
        return -loss

    def gradient(self, f: Tensor, y: Tensor) -> Tensor:
        """That of `loss`, [N, 1, K]: a root of the empirical Fisher."""
        f = f.double().requires_grad_()
        (gradient,) = torch.autograd.grad(self.loss(f, y).sum(), f)
        return gradient[:, None, : f.shape[1] // (1 + self.paired)]

    def sampled_root(self, f: Tensor, y: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Random rows S [N, count, K] with E[SᵀS] the Hessian: a root of the Monte Carlo Fisher."""
        scales = self.hessian_factor(f, y).d[:, None].expand(-1, count, -1)
        noise = torch.randn(scales.shape, generator=generator, dtype=scales.dtype, device=f.device)
        return noise * scales / count**0.5

    def log_tilted_sampled(self, draws: Tensor, y: Tensor, alpha: float) -> Tensor:
        """(1/α) log E[p(y | f)^α] [N] from draws [S, N, C]; at α = 0, its limit E[log p]."""
        log_p = -self.loss(draws, y)
        if alpha == 0:
            return log_p.mean(0)
        return ((alpha * log_p).logsumexp(0) - log(len(draws))) / alpha
