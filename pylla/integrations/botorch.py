"""A regression posterior as a BoTorch model."""

from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from ..posteriors.state import PosteriorState

# Small sets of candidates share one joint prediction, up to this many outputs, and its blocks
# between sets are dropped: up to here a pass over the network costs more than they do.
_JOINT_OUTPUTS = 128


class PyllaModel(Model):
    """Joint Gaussian posteriors, differentiable in the candidates, for any acquisition function.

    Args:
        posterior: A regression posterior over a network that takes [N, d]. It is not copied, so a
            new fit, prior or noise shows here. It need not have `enable_backprop`.
    """

    def __init__(self, posterior: Any) -> None:
        if not isinstance(posterior, PosteriorState):
            kind = type(posterior).__name__
            raise TypeError(f"posterior must be one of pylla's over a network, got {kind}")
        if not posterior.likelihood.is_gaussian:
            raise ValueError(f"BoTorch needs a regression posterior, got {posterior.likelihood}")
        super().__init__()
        self.source: Any = posterior

    @property
    def num_outputs(self) -> int:
        self.source._check_fitted()
        return self.source.n_outputs

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def _moments(self, sets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For sets [B, q, d]: means and noise [B, q, C], and covariances [B, q, C, q, C]."""
        (_, q, _), C, source = sets.shape, self.num_outputs, self.source
        parts = []
        for group in sets.split(len(sets) if q == 1 else max(1, _JOINT_OUTPUTS // (q * C))):
            *moments, covariance = source(group.flatten(0, 1), joint=q > 1)
            if q > 1:
                covariance = covariance.reshape(len(group), q * C, len(group), q * C)
                covariance = covariance.diagonal(0, 0, 2).permute(2, 0, 1)
            parts.append((torch.cat([part.reshape(-1, C) for part in moments], 1), covariance))
        outputs, covariance = map(torch.cat, zip(*parts, strict=True))
        mean, unit = source.likelihood.split(outputs)
        noise = (unit * source.sigma_noise.detach().square()).expand_as(mean)
        return mean.reshape(-1, q, C), noise.reshape(-1, q, C), covariance.reshape(-1, q, C, q, C)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Any:
        """The joint Gaussian over the outputs at each set of q candidates X [..., q, d].

        Args:
            observation_noise: Add the likelihood's noise, or these variances [..., q, outputs].
        """
        if X.ndim < 2 or not X.numel():
            raise ValueError(f"X must be [..., q, d] and not empty, got {list(X.shape)}")
        before, self.source.enable_backprop = self.source.enable_backprop, True
        try:
            mean, noise, covariance = (t.to(X) for t in self._moments(X.reshape(-1, *X.shape[-2:])))
        finally:
            self.source.enable_backprop = before
        if output_indices is not None:
            mean, noise = mean[..., output_indices], noise[..., output_indices]
            covariance = covariance[:, :, output_indices][..., output_indices]
        mean = mean.reshape(*X.shape[:-1], -1)
        covariance = covariance.reshape(*X.shape[:-2], *[mean.shape[-2:].numel()] * 2)
        if observation_noise is not False:
            noise = noise.reshape(mean.shape) if observation_noise is True else observation_noise
            covariance = covariance + noise.to(X).expand_as(mean).flatten(-2).diag_embed()
        # As an operator, the covariance is factorised only if it is sampled from.
        operator = DenseLinearOperator(covariance)
        posterior = GPyTorchPosterior(
            MultivariateNormal(mean[..., 0], operator)
            if mean.shape[-1] == 1
            else MultitaskMultivariateNormal(mean, operator)
        )
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior=posterior, X=X)
