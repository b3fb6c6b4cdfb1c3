"""Posteriors that are a curvature plus a prior, and their marginal likelihood."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from ..curvature import Extent, Scale, Solver
from ..curvature.version import Version
from ..io.fits import EvidenceTerms
from ..linearize import Form, Linearizer
from .base import Posterior


class EvidencePosterior(Posterior):
    _solver: Solver
    # Of the rows that the curvature holds: the summed loss at unit noise, and their number.
    _loss: Tensor
    _rows: int
    # The uncertain weights at the fit, which may have been trained on since.
    _theta: Tensor
    _detached: tuple[Version, Scale] | None = None

    @property
    def prior_mean(self) -> Tensor:
        """μ: one number, or one for each weight. Predictions do not depend on it."""
        return self._prior_mean

    @prior_mean.setter
    def prior_mean(self, value: float | Tensor) -> None:
        mean = torch.as_tensor(value, dtype=torch.float64, device=self._linearizer.device).clone()
        if self._knows_weights:
            self._check_prior_mean(mean, self._linearizer)
        self._prior_mean = mean

    @staticmethod
    def _check_prior_mean(mean: Tensor, linearizer: Linearizer) -> None:
        P = sum(linearizer.sizes.values())
        if mean.shape not in ((), (1,), (P,)) or not mean.isfinite().all():
            raise ValueError(f"prior_mean must be 1 or {P} finite numbers, got {mean}")

    def _new_linearizer(self, x: Any) -> Linearizer:
        linearizer = super()._new_linearizer(x)
        self._check_prior_mean(self._prior_mean, linearizer)
        return linearizer

    def _commit_curvature(
        self,
        linearizer: Linearizer,
        solver: Solver,
        loss: Tensor,
        rows: int,
        outputs: int,
        n: int,
        **fit: Any,
    ) -> None:
        fit |= {
            "_theta": linearizer.vector(),
            "_detached": None,
            "_prior_mean": self._prior_mean.to(linearizer.device),
        }
        self._commit(linearizer, n, outputs, _solver=solver, _loss=loss, _rows=rows, **fit)

    def _commit_merged(self, parts: list[Any], solver: Solver, **fit: Any) -> None:
        loss = torch.stack([part._loss for part in parts]).sum()
        rows, n = sum(part._rows for part in parts), sum(part.n_data for part in parts)
        self._commit_curvature(self._linearizer, solver, loss, rows, self.n_outputs, n, **fit)

    def _export_evidence(self) -> EvidenceTerms:
        return EvidenceTerms(self._loss, self._rows, self._prior_mean.detach())

    def _restore_evidence(self, terms: EvidenceTerms, linearizer: Linearizer) -> None:
        self._loss, self._rows, self._prior_mean = terms.loss, terms.row_count, terms.prior_mean
        self._theta = linearizer.vector()

    def _scale(self, prior: Tensor | None = None) -> Scale:
        gain = (self._noise.square() * self.temperature).reciprocal()
        return Scale(self._prior if prior is None else prior, gain, self._linearizer.sizes)

    def _get_detached_scale(self) -> Scale:
        """The same tensors until a hyperparameter changes, so that no cache reads their values."""
        version, cached = Version(self._prior, self._noise, value=self.temperature), self._detached
        if cached is None or cached[0] != version:
            with torch.inference_mode(False):
                cached = self._detached = version, self._scale().detach()
        return cached[1]

    @property
    def _form(self) -> Form:
        return Form(self._solver.width, heads=self._solver.takes_heads)

    def _form_for(self, extent: Extent) -> Form:
        form = super()._form_for(extent)
        return (
            form._replace(stays_factored=self._solver.stays_factored)
            if extent == "variance"
            else form
        )

    def _covariance(self, jacobian: Any, extent: Extent) -> Tensor:
        return self._solver.covariance(jacobian, self._get_detached_scale(), extent)

    @property
    def loss(self) -> Tensor:
        """The summed loss, at unit noise, of the rows conditioned on."""
        self._check_fitted()
        return self._loss

    @property
    def log_likelihood(self) -> Tensor:
        """log p(y | θ̂) of the rows conditioned on, over the temperature."""
        self._check_fitted()
        value = self.likelihood.log_likelihood(self._loss, self._rows, self.n_outputs, self._noise)
        return value / self.temperature

    def _scatter(self, scale: Scale) -> Tensor:
        parts = (
            (self._theta.double() - self._prior_mean).square_().split(list(scale.sizes.values()))
        )
        pairs = zip(parts, scale.blocks(), strict=True)
        return torch.cat(
            [prior * part.sum() if len(prior) == 1 else prior * part for part, prior in pairs]
        ).sum()

    @property
    def scatter(self) -> Tensor:
        """(θ̂ − μ)ᵀ diag(δ) (θ̂ − μ)."""
        self._check_fitted()
        return self._scatter(self._scale())

    @property
    def log_det_ratio(self) -> Tensor:
        """log|posterior precision| − log|prior precision|."""
        self._check_fitted()
        return self._solver.log_det_ratio(self._scale())

    def log_marginal_likelihood(
        self,
        prior_precision: float | Tensor | None = None,
        sigma_noise: float | Tensor | None = None,
    ) -> Tensor:
        """`log_likelihood` − ½ (`scatter` + `log_det_ratio`), differentiable in δ and σ.

        A value given here replaces the posterior's.
        """
        self._check_fitted()
        trial = copy(self)  # so that a bad σ leaves δ as it was
        if prior_precision is not None:
            trial.prior_precision = prior_precision
        if sigma_noise is not None:
            trial.sigma_noise = sigma_noise
        self._prior = self._prior if prior_precision is None else trial._prior
        self._noise = self._noise if sigma_noise is None else trial._noise
        return self.log_likelihood - 0.5 * (self.scatter + self.log_det_ratio)
