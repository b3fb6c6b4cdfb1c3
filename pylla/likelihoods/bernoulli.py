from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .._utils.cotangents import Projection
from .._utils.transfer import send_tensor
from .base import Likelihood, check_length, check_unit_interval, checked_vector
from .links import probit_scaled


@dataclass(eq=False)
class BernoulliLikelihood(Likelihood):
    """Independent y ~ Bernoulli(sigmoid(f)). Targets are in [0, 1]: [N, C], or [N] for one logit.

    The attributes, one entry for each output, mean what they do in `nn.BCEWithLogitsLoss`.
    """

    name = "bernoulli"
    weight: Tensor | None = None
    pos_weight: Tensor | None = None

    def __post_init__(self) -> None:
        self.weight = checked_vector("weight", self.weight)
        self.pos_weight = checked_vector("pos_weight", self.pos_weight)

    def targets(self, f: Tensor, y: Tensor) -> Tensor:
        if y.shape != f.shape and (*y.shape, 1) != f.shape:
            raise ValueError(
                f"bernoulli targets must have the logits' shape {list(f.shape)}, "
                f"got {list(y.shape)}"
            )
        check_length("weight", self.weight, f.shape[1], 1)
        check_length("pos_weight", self.pos_weight, f.shape[1], 1)
        check_unit_interval(y)
        return send_tensor(y, f.device, torch.float64).reshape(f.shape)

    def _masses(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """What multiplies −log p and −log(1 − p) in the loss."""
        weight, pos_weight = (
            1 if option is None else send_tensor(option, y.device, y.dtype)
            for option in (self.weight, self.pos_weight)
        )
        return weight * pos_weight * y, weight * (1 - y)

    def loss(self, f: Tensor, y: Tensor) -> Tensor:
        positive, negative = self._masses(y)
        return -(positive * F.logsigmoid(f) + negative * F.logsigmoid(-f)).sum(-1)

    def hessian_factor(self, f: Tensor, y: Tensor) -> Projection:
        positive, negative = self._masses(y)
        f = f.double()
        return Projection(((positive + negative) * f.sigmoid() * (-f).sigmoid()).sqrt())

    def inverse_link(self, f: Tensor) -> Tensor:
        return f.sigmoid()

    def link(self, mean: Tensor) -> Tensor:
        return mean.logit(torch.finfo(mean.dtype).eps)

    def classes(self, y: Tensor) -> Tensor:
        if y.numel() != len(y):
            raise ValueError(f"balanced sampling needs one label a row, got {list(y.shape)}")
        return (y.flatten() > 0.5).long()

    def log_predictive(self, f: Tensor, variance: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        return -self.loss(probit_scaled(f, variance), y)
