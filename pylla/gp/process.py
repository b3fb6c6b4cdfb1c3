"""What every Gaussian process has: its prior, its checks of the data, and its predictions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._utils import checks
from .._utils.arguments import check_choice, check_count, positive_scalar
from .._utils.memory import check_fits
from .._utils.transfer import send_tensor
from ..curvature.algebra import check_positive
from ..curvature.base import Extent, variances
from ..io.gp import DenseFit, GPRecord, GPSettings, SparseFit, decode_gp, encode_gp
from ..likelihoods import get_likelihood, links, normal
from .functions import Covariance, CovarianceLike, Mean, MeanLike, as_rows

# A chunk of K(x, basis) has about this many entries, so that the passes over it stay in cache.
_CHUNK_ENTRIES = 2**17
_LEAST_ROWS = 256
# A state holds no code, so the prior on this many rows stands for its functions. On other hardware,
# a float32 network within them may differ by up to this share of the largest value.
_WITNESSES, _SAME_PRIOR = 16, 1e-3


class Batch(NamedTuple):
    x: Tensor  # [N, D]
    offset: Tensor  # the prior mean [N, C]
    y: Tensor

    def take(self, rows: slice | Tensor) -> "Batch":
        return Batch(*(part[rows] for part in self))


class Conditioned(Protocol):
    """A posterior at fixed hyperparameters. Its mean is the prior's plus K(x, basis) · weights."""

    basis: Tensor  # [M, D]
    weights: Tensor  # [M, C]

    def covariance(self, cross: Tensor, prior: Tensor, extent: Extent) -> Tensor:
        """From K(x, basis) [N, 1, M] and K(x, x), which is [N, 1] or, if joint, [N, 1, N, 1]."""


def chunk_rows(width: int) -> int:
    return max(_LEAST_ROWS, _CHUNK_ENTRIES // width)


def _pairwise_probit(mean: Tensor, covariance: Tensor) -> Tensor:
    """softmax(f)_c = 1 / Σ_d exp(f_d − f_c), with the probit approximation on each difference.

    No data lower the variance of a shift that all logits share, and differences ignore it.
    """
    variance = variances(covariance)
    spread = (variance[:, None] + variance[:, :, None] - 2 * covariance).clamp(min=0)
    gaps = links.probit_scaled(mean[:, None] - mean[:, :, None], spread)
    return (-gaps.logsumexp(2)).softmax(1)


def _check_same_prior(name: str, actual: Tensor, expected: Tensor) -> None:
    expected = expected.to(actual)
    tolerance = _SAME_PRIOR * expected.abs().max()
    if actual.shape != expected.shape or (actual - expected).abs().max() > tolerance:
        raise ValueError(
            f"the state is of another {name} function; build the GP as it was then, "
            "and load the weights of any network in its mean first"
        )


class GaussianProcess(ABC):
    """C latent functions, independent under the prior, with one covariance function.

    All algebra is in float64. Predictions are float64 for float64 inputs and float32 otherwise, and
    are differentiable in inputs that require it.
    """

    def __init__(
        self,
        covariance: CovarianceLike,
        likelihood: str,
        mean: MeanLike,
        sigma_noise: float | None = None,
        learn_noise: bool = True,
    ) -> None:
        check_choice("likelihood", likelihood, ("regression", "classification", "bernoulli"))
        self.likelihood = get_likelihood(likelihood)
        if self.likelihood.has_noise and sigma_noise is None and not learn_noise:
            raise ValueError("learn_noise=False needs a sigma_noise to hold")
        learn_noise &= self.likelihood.has_noise
        with torch.inference_mode(False):
            self._covariance, self._mean = Covariance(covariance), Mean(mean)
            self._log_noise = torch.zeros((), dtype=torch.float64, requires_grad=learn_noise)
        self._noise_is_set = False
        if sigma_noise is not None:
            self.sigma_noise = sigma_noise
        self._features = 0  # D, once fitted
        self._cached: tuple[Tensor, Conditioned] | None = None

    @property
    def covariance(self) -> Any:
        """The covariance function. Of a module, this is the copy that `fit` trains."""
        return self._covariance.function

    @property
    def sigma_noise(self) -> float:
        """The standard deviation of a regression's observation noise."""
        return self._log_noise.detach().exp().item()

    @sigma_noise.setter
    def sigma_noise(self, value: float) -> None:
        if not self.likelihood.has_noise:
            raise ValueError(f"sigma_noise has no meaning under {self.likelihood}")
        self._log_noise.detach().copy_(positive_scalar("sigma_noise", value).detach().log())
        self._noise_is_set = True

    def parameters(self) -> list[Tensor]:
        """The hyperparameters that are learned: the covariance function's, and log σ."""
        return [p for p in (*self._covariance.parameters(), self._log_noise) if p.requires_grad]

    def _check_fitted(self) -> None:
        if not self._features:
            raise RuntimeError("the GP has no data yet; call fit first")

    def _checked_rows(self, x: Tensor) -> Tensor:
        self._check_fitted()
        if (rows := as_rows(x)).shape[1] != self._features:
            raise ValueError(f"the GP was fitted on {self._features} features, got {rows.shape[1]}")
        return rows

    @torch.no_grad()
    def _batch(self, x: Tensor, y: Tensor, outputs: int | None = None) -> Batch:
        """A checked copy of the data. Unless given, C comes from the mean or else from y."""
        rows = as_rows(x)
        if not isinstance(y, Tensor):
            raise TypeError(f"targets must be a tensor, got {type(y).__name__}")
        if y.shape[:1] != rows.shape[:1]:
            raise ValueError(f"there are {len(rows)} inputs, but the targets are {list(y.shape)}")
        offset, softmax = self._mean(x), self.likelihood == "classification"
        if callable(self._mean.function):
            outputs = offset.shape[1]
        elif outputs is None and softmax and y.ndim == 1 and not y.is_floating_point():
            outputs = max(2, int(y.max()) + 1)
        elif outputs is None:
            outputs = max(1 + softmax, y[0].numel())
        check_fits(8 * len(y) * outputs, x.device, f"{outputs:,} outputs", "number classes from 0")
        y = self.likelihood.targets(offset := offset.expand(-1, outputs), y)
        if softmax and y.ndim == 2 and ((y.sum(1) - 1).abs() > 1e-5).any():
            raise ValueError('each row of probabilities must sum to 1; or use "bernoulli"')
        return Batch(rows.clone(), offset, y.clone())

    def _adopt(self, x: Tensor) -> None:
        """Forget any earlier data, for inputs like these."""
        self._device, self._features, self._cached = x.device, x[0].numel(), None
        self._witnesses = x[:: -(-len(x) // _WITNESSES)].detach().clone()
        self._covariance.prepare(self._device)

    def _start_noise(self, data: Batch) -> None:
        """An unknown σ starts at a third of the targets' spread."""
        if self.likelihood.has_noise and not self._noise_is_set:
            spread = (data.y - data.offset).var(0, correction=0).mean().sqrt().item()
            self.sigma_noise = spread / 3 or 1.0

    @property
    def _noise_to_beat(self) -> float:
        """σ, or 1 for logits; but a mean function may leave nothing to learn."""
        return 0.0 if callable(self._mean.function) else self.sigma_noise

    @contextmanager
    def _or_as_before(self) -> Iterator[None]:
        """If a fit fails or is interrupted, keep the earlier one and its hyperparameters."""
        attributes, noise = dict(vars(self)), self._log_noise.detach().clone()
        values = {k: t.detach().clone() for k, t in self._covariance.state_dict().items()}
        try:
            yield
        except BaseException:
            self.__dict__ = attributes
            self._log_noise.detach().copy_(noise)
            self._covariance.to(attributes.get("_device", noise.device))
            self._covariance.load_state_dict(values, strict=False)
            raise

    @abstractmethod
    def _export_fit(self) -> DenseFit | SparseFit:
        """Return the record of what `fit` has computed, besides the hyperparameters."""

    @abstractmethod
    def _restore_fit(self, fit: Any) -> None:
        """Invert `_export_fit`."""

    def _get_settings(self) -> GPSettings:
        return GPSettings(type(self).__name__, self.likelihood.name)

    @torch.no_grad()
    def _probe_prior(self) -> tuple[Tensor, Tensor]:
        """Return the prior's covariance and mean on the rows that identify it."""
        rows = as_rows(self._witnesses)
        return self._covariance(rows, rows), self._mean(self._witnesses)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the fit and its hyperparameters, as tensors and plain values."""
        self._check_fitted()
        covariance, mean = self._probe_prior()
        record = GPRecord(
            settings=self._get_settings(),
            covariance_state=self._covariance.get_module().state_dict(),
            log_noise=self._log_noise.detach(),
            probe_inputs=self._witnesses,
            probe_covariance=covariance,
            probe_mean=mean,
            fit=self._export_fit(),
        )
        return deepcopy(encode_gp(record))

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take on the fit of a GP that was built as this one was. A failure changes nothing."""
        record = deepcopy(decode_gp(state_dict, self._get_settings()))
        with self._or_as_before():
            try:
                self._covariance.get_module().load_state_dict(record.covariance_state)
            except RuntimeError as error:
                raise ValueError(f"the state is of another covariance function: {error}") from None
            self._log_noise.detach().copy_(record.log_noise)
            self._noise_is_set = True
            self._adopt(record.probe_inputs)
            covariance, mean = self._probe_prior()
            _check_same_prior("covariance", covariance, record.probe_covariance)
            _check_same_prior("mean", mean, record.probe_mean)
            self._restore_fit(record.fit)

    @abstractmethod
    def _condition(self) -> Conditioned:
        """The posterior at the present hyperparameters."""

    def _posterior(self) -> Conditioned:
        """`_condition`, done again only once a hyperparameter has changed."""
        state = [*self._covariance.parameters(), *self._covariance.buffers(), self._log_noise]
        parts = [send_tensor(part.detach().flatten(), self._device) for part in state]
        values = torch.cat(parts)  # so that one read compares them all
        if self._cached is None or not values.equal(self._cached[0]):
            self._cached = None  # free it first
            with torch.inference_mode(False), torch.no_grad():
                posterior = self._condition()
            checks.settle()  # a posterior that fails its checks must not be cached
            self._cached = values, posterior
        return self._cached[1]

    def _moments(self, x: Tensor, extent: Extent) -> tuple[Tensor, Tensor]:
        rows, posterior = self._checked_rows(x), self._posterior()
        (M, C), N, joint = posterior.weights.shape, len(rows), extent == "joint"
        if joint:
            what = f"the joint covariance of {N * C:,} outputs"
            check_fits(32 * N * C * (N * C + M), x.device, what, "pass fewer rows")
        means, covariances = [], []
        with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
            for part in rows.split(N if joint else chunk_rows(M)):
                cross = self._covariance(part, posterior.basis)
                if joint:
                    prior = self._covariance(part, part)[:, None, :, None]
                else:
                    prior = self._covariance.diagonal(part)[:, None]
                means.append(cross @ posterior.weights)
                covariances.append(posterior.covariance(cross[:, None], prior, extent))
                check_positive(variances(covariances[-1]), variances(prior))
            return torch.cat(means) + self._mean(x), torch.cat(covariances)

    @checks.defer_until_return
    def predictive_moments(self, x: Tensor, *, joint: bool = False) -> tuple[Tensor, Tensor]:
        """The latent mean [N, C] and covariance [N, C, C], without observation noise.

        With `joint`, the mean is [N·C] and the covariance [N·C, N·C].
        """
        mean, covariance = self._moments(x, "joint" if joint else "marginal")
        if joint:
            mean, covariance = mean.flatten(), covariance.flatten(2).flatten(0, 1)
        return _like(mean, x), _like(covariance, x)

    @checks.defer_until_return
    def __call__(
        self,
        x: Tensor,
        *,
        link_approx: str = "probit",
        n_samples: int = 100,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Predict probabilities [N, C]; in regression, `predictive_moments`.

        Args:
            link_approx: "probit", or "mc" for the mean over `n_samples` draws.
        """
        check_choice("link_approx", link_approx, ("probit", "mc"))
        check_count("n_samples", n_samples)
        if self.likelihood.predicts_moments:
            return self.predictive_moments(x)
        softmax = self.likelihood == "classification"
        mean, spread = self._moments(x, "marginal" if softmax else "variance")
        if link_approx == "probit":
            p = _pairwise_probit(mean, spread) if softmax else links.probit_scaled(mean, spread)
            return _like(p if softmax else p.sigmoid(), x)
        step = max(1, _CHUNK_ENTRIES // n_samples)
        pairs = zip(mean.split(step), normal.compute_root(mean, spread).split(step), strict=True)
        draws = (normal.draw_from_root(*pair, n_samples, generator) for pair in pairs)
        return _like(torch.cat([self.likelihood.inverse_link(f).mean(0) for f in draws]), x)

    @checks.defer_until_return
    def functional_samples(
        self, x: Tensor, *, n_samples: int = 100, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws [S, N, C] of the latent functions, each one joint over all rows."""
        check_count("n_samples", n_samples)
        mean, covariance = self._moments(x, "joint")
        draws = normal.draw(
            mean.flatten(), covariance.flatten(2).flatten(0, 1), n_samples, generator
        )
        return _like(draws.reshape(n_samples, *mean.shape), x)


def _like(result: Tensor, x: Tensor) -> Tensor:
    return result if x.dtype == torch.float64 else result.float()
