from dataclasses import dataclass

import torch
from torch import Tensor

from .._utils.checks import defers, require
from .._utils.cotangents import Projection
from .._utils.transfer import send_tensor
from .base import Likelihood, check_length, check_unit_interval, checked_vector
from .links import probit_scaled

RETURNS_PROBABILITIES = "the model returns probabilities; take off its softmax, for the logits"


@dataclass(eq=False)
class CategoricalLikelihood(Likelihood):
    """y ~ Categorical(softmax(f)). Targets are class indices [N] or probabilities [N, C].

    The attributes mean what they do in `nn.CrossEntropyLoss`.
    """

    name = "classification"
    links = ("probit", "mc", "bridge", "bridge_norm")
    weight: Tensor | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        self.weight = checked_vector("weight", self.weight)
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be in [0, 1], got {self.label_smoothing}")

    def observed(self, y: Tensor) -> Tensor | None:
        if y.is_floating_point():
            return None
        mask = y.long() != self.ignore_index
        return None if mask.all() else mask

    def _check_classes(self, C: int) -> None:
        if C < 2:
            raise ValueError(
                f'{self.name} needs at least two logits, but the model gives one; use "bernoulli"'
            )

    def targets(self, f: Tensor, y: Tensor) -> Tensor:
        N, C = f.shape
        self._check_classes(C)
        check_length("weight", self.weight, C)
        if y.is_floating_point() and y.shape == f.shape:
            check_unit_interval(y)
            return send_tensor(y, f.device, torch.float64)
        if y.shape != (N,) or y.is_floating_point():
            raise ValueError(
                f"{self.name} targets must be {N} integer class indices or floating-point "
                f"probabilities [{N}, {C}], got {y.dtype} {list(y.shape)}"
            )
        y = y.long()
        if defers(y):  # until the check is read, a bad label must not index anything
            require(((y >= 0) & (y < C)).all(), f"a label is outside the {C} classes")
            return send_tensor(y.clamp(0, C - 1), f.device)
        low, high = map(int, y.aminmax())
        if low < 0 or high >= C:
            raise ValueError(f"label {low if low < 0 else high} is outside the {C} classes")
        return send_tensor(y, f.device)

    def check_outputs(self, f: Tensor) -> None:
        normalised = (f.min() >= 0) & ((f.sum(1) - 1).abs().max() < 1e-5)
        require(~normalised, RETURNS_PROBABILITIES)

    def _masses(self, f: Tensor, y: Tensor) -> Tensor:
        """What multiplies each −log p in the loss, [N, C]."""
        C = f.shape[-1]
        masses = (y if y.ndim == 2 else y[:, None] == torch.arange(C, device=y.device)).to(f.dtype)
        if self.label_smoothing:
            masses = masses * (1 - self.label_smoothing) + self.label_smoothing / C
        return (
            masses if self.weight is None else masses * send_tensor(self.weight, f.device, f.dtype)
        )

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        return -(f.log_softmax(-1) * self._masses(f, y)).sum(-1)

    def rank(self, outputs: int) -> int:
        self._check_classes(outputs)
        return outputs - 1

    def _scales(self, f: Tensor, y: Tensor) -> Tensor:
        """The root of what multiplies each row's Hessian, [N, 1]."""
        if self.weight is None and y.ndim == 1:
            return f.new_ones(len(f), 1)
        return self._masses(f, y).sum(1, keepdim=True).sqrt()

    def hessian_factor(self, f: Tensor, y: Tensor) -> Projection:
        # With q = √p, diag(p) − ppᵀ = diag(q) (I − qqᵀ) diag(q).
        q = f.double().softmax(-1).sqrt()
        return Projection(q * self._scales(q, y), q)

    def sampled_root(self, f: Tensor, y: Tensor, count: int, generator: torch.Generator) -> Tensor:
        p = f.double().softmax(-1)
        # By the inverse CDF: on CUDA, `multinomial` ends in a device-side assertion if p is NaN.
        uniform = torch.rand(len(p), count, generator=generator, dtype=p.dtype, device=p.device)
        cumulative = p.cumsum(1)
        thresholds = cumulative[:, :-1] / cumulative[:, -1:]
        labels = torch.searchsorted(thresholds.contiguous(), uniform, right=True)
        one_hot = labels[..., None] == torch.arange(p.shape[1], device=p.device)
        return (p[:, None] - one_hot.to(p.dtype)) * (self._scales(p, y)[..., None] / count**0.5)

    def inverse_link(self, f: Tensor) -> Tensor:
        return f.softmax(-1)

    def link(self, mean: Tensor) -> Tensor:
        return mean.clamp(min=torch.finfo(mean.dtype).tiny).log()

    def classes(self, y: Tensor) -> Tensor:
        return y.argmax(1) if y.ndim == 2 else y.long()

    def anchors(self, f: Tensor, y: Tensor | None) -> Tensor:
        return self.classes(f if y is None else y)

    def log_predictive(self, f: Tensor, variance: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        return -self.loss(probit_scaled(f, variance), y)


@dataclass(eq=False)
class BradleyTerryLikelihood(CategoricalLikelihood):
    """Preferences between two items, from a model of each item's reward.

    In a fit the model takes pairs and gives [N, 2], and y is the index of the preferred item. In
    prediction it takes single items, and the posterior gives their rewards' moments.
    """

    name = "reward_modeling"
    predicts_moments = True

    def targets(self, f: Tensor, y: Tensor) -> Tensor:
        if f.shape[1] != 2:
            raise ValueError(f"{self.name} needs two rewards for each pair, got {f.shape[1]}")
        return super().targets(f, y)
