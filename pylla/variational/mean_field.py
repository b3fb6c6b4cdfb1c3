"""Mean-field Gaussian weights under a Gaussian prior (Blundell et al., 2015)."""

from typing import Any

from torch import Tensor, nn

from .._utils.arguments import checked_prior_mean
from ..curvature import Scale
from ..likelihoods import LikelihoodLike
from .base import VariationalPosterior
from .problem import Problem
from .training import Divergence, Family


def gaussian_kl(mean: Tensor, log_ratio: Tensor, centre: Tensor, precision: Tensor) -> Divergence:
    """KL(N(mean, ratio² / precision) ‖ N(centre, 1 / precision)), summed over the weights."""
    offset = mean - centre
    by_mean, by_ratio = precision * offset, (2 * log_ratio).exp_().sub_(1)
    return 0.5 * (by_ratio.sum() + by_mean @ offset) - log_ratio.sum(), by_mean, by_ratio


class MeanField(VariationalPosterior):
    """Independent Gaussian weights. Further arguments are `VariationalPosterior`'s.

    Args:
        prior_precision: δ: one number, or one for each parameter or for each weight. By default
            the prior is centred on the trained weights, with a width that the fit chooses in
            proportion to each tensor's size.
        prior_mean: One number, or one for each weight. If δ is given, the default is zero.
    """

    _kind = "MeanField"

    def __init__(
        self,
        model: nn.Module,
        likelihood: LikelihoodLike,
        sigma_noise: float | Tensor | None = None,
        prior_precision: float | Tensor | None = None,
        prior_mean: float | Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, likelihood, sigma_noise, **options)
        if prior_precision is not None:
            self.prior_precision = prior_precision
        elif prior_mean is not None:
            raise ValueError("prior_mean needs prior_precision: the default prior has its own mean")
        self.prior_mean = prior_mean

    @property
    def _default_iterations(self) -> int:
        # The default prior starts the fit close to its optimum.
        return 2000 if "prior_precision" in self._given else 200

    def _family(self, problem: Problem) -> Family:
        trained, curvature = problem.trained, problem.curvature
        if (prior := self._given.get("prior_precision")) is not None:
            centre = checked_prior_mean(0 if self.prior_mean is None else self.prior_mean, trained)
        else:
            width = problem.choose_width(lambda w: (curvature + (w * problem.size) ** -2).rsqrt())
            prior, centre = (width * problem.tensor_sizes.double()) ** -2, trained
        prior = prior.detach().to(trained.device)
        precision = Scale(prior, prior, problem.linearizer.sizes).diagonal().to(trained)
        prior_scale = precision.rsqrt()
        unit, far = problem.size.minimum(prior_scale), centre is not trained
        return Family(
            # The optimum, where the loss is quadratic.
            spread=-0.5 * (curvature / precision).log1p(),
            scale=lambda _, log_ratio: prior_scale * log_ratio.exp(),
            kl=lambda mean, log_ratio: gaussian_kl(mean, log_ratio, centre, precision),
            unit=unit,
            least_unit=(lambda scale: unit.minimum(100 * scale)) if far else None,
            anchored=not far,
            prior=prior,
        )

    def _arguments(self) -> dict[str, Any]:
        given = {"prior_precision": self._given.get("prior_precision")}
        return super()._arguments() | given | {"prior_mean": self.prior_mean}
