"""Tuning of the step size and the mass matrix during the warm-up."""

from numbers import Real
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...kernels.nuts_step.reference import dual_average
from ..base import Adaptation, Info, Sampler, State
from ..density import LogProb
from ..metric import Explicit, InverseMass, Metric, as_metric

_GAIN = 20.0


class Window(NamedTuple):
    length: int
    learns: bool  # a mass matrix is estimated from its draws
    gain: float  # of the dual averaging


def windows(num_warmup: int, chains: int, learns_mass: bool) -> list[Window]:
    """The first lets the chains find the bulk, the middle ones double in length, and the last fits
    the step size to the final matrix.

    Steps are dear until there is a matrix, so the more chains there are to pool, the sooner it
    comes. The doubling has a ceiling, because a random walk improves its matrix only by so much in
    a window, however long. Hoffman and Gelman's gain finds the step size's scale quickly, but
    swings so widely that its average is too small: at a target of 0.8 it accepts 0.9 or more. Later
    windows take a fifth.
    """
    if num_warmup < 20:
        return [Window(num_warmup, False, _GAIN)]
    length = min(25, max(5, 100 // chains))
    first = min(3 * length, num_warmup * 15 // 100)
    if not learns_mass:
        return [Window(first, False, _GAIN), Window(num_warmup - first, False, _GAIN / 5)]
    last = max(num_warmup // 10, min(50, num_warmup // 4))
    left, lengths = num_warmup - first - last, [first]
    while left:
        lengths.append(left if left < max(3 * length, num_warmup // 3) else length)
        left, length = left - lengths[-1], min(2 * length, max(100, num_warmup // 25))
    return [
        Window(length, 0 < index < len(lengths), _GAIN if index < 3 else _GAIN / 5)
        for index, length in enumerate([*lengths, last])
    ]


class Moments:
    """The covariance within chains, pooled, so that chains in different modes do not widen it."""

    def __init__(self, origin: Tensor, dense: bool) -> None:
        self.origin, self.dense = origin.double(), dense
        self.counts, self.sums = self.origin.new_zeros(len(origin)), torch.zeros_like(self.origin)
        self.squares = self.origin.new_zeros([origin.shape[1]] * (1 + dense))

    def _squared(self, rows: Tensor) -> Tensor:
        return rows.mT @ rows if self.dense else rows.square().sum(0)

    def add(self, draws: Tensor, counts: Tensor | None = None) -> None:
        """Take in draws [chains, n, D], or only each chain's first `counts`."""
        shifted, n = draws - self.origin[:, None], draws.shape[1]
        if counts is not None:
            shifted *= (torch.arange(n, device=draws.device) < counts[:, None])[..., None]
        self.counts += n if counts is None else counts.clamp(max=n)
        self.sums += shifted.sum(1)
        self.squares += self._squared(shifted.flatten(0, 1))

    def metric(self, previous: Metric) -> Metric:
        """The estimate, unless some coordinate never moved."""
        freedom = (self.counts - 1).clamp(min=0).sum()
        means = self._squared(self.sums / self.counts.clamp(min=1).sqrt()[:, None])
        covariance = (self.squares - means) / freedom
        variance = covariance.diagonal() if self.dense else covariance
        if not (covariance.isfinite().all() and (variance > 0).all()):
            return previous
        if self.dense:
            # Shrinking the correlations keeps it definite, and is the same in any units.
            weight = len(variance) / (len(variance) + freedom)
            covariance = covariance.lerp(variance.diag(), weight)
        return Explicit(covariance)


def _variances(metric: Metric) -> Tensor:
    """Of a learned matrix, or of the identity that comes before the first."""
    if not isinstance(metric, Explicit):
        return torch.ones((), dtype=torch.float64, device="cpu")
    return metric.matrix if metric.matrix.ndim == 1 else metric.matrix.diagonal()


def pooled(log_step: Tensor) -> Tensor:
    """Step sizes [chains] from their noisy logarithms: the median for every chain within a factor
    of two of it. The others are somewhere different, and keep their own."""
    median = log_step.median()
    return torch.where((log_step - median).abs() < 0.7, median, log_step).exp()


class Tunable(Sampler):
    """A sampler on [chains, D] with a step size for each chain and one metric."""

    def __init__(
        self,
        log_prob: LogProb,
        step_size: float | Tensor,
        inverse_mass_matrix: InverseMass,
        target_acceptance: float | None,
    ) -> None:
        self.log_prob, self.target_acceptance = log_prob, target_acceptance
        self.step_size = torch.as_tensor(step_size, dtype=torch.float64).detach().clone()
        if self.step_size.ndim > 1 or not (self.step_size.log().isfinite()).all():
            raise ValueError(
                f"step_size must be positive and finite, a number or [chains], got {step_size}"
            )
        if target_acceptance is not None and not (
            isinstance(target_acceptance, Real) and 0 < target_acceptance < 1
        ):
            raise ValueError(
                "target_acceptance must be between 0 and 1, or None to keep the step size, "
                f"got {target_acceptance!r}"
            )
        self.learns: str | None = None
        if isinstance(inverse_mass_matrix, str):
            self.learns, inverse_mass_matrix = inverse_mass_matrix, None
            if self.learns not in ("diagonal", "dense"):
                raise ValueError(
                    f"inverse_mass_matrix learns 'diagonal' or 'dense', got {self.learns!r}"
                )
        if target_acceptance is None:
            self.learns = None  # A step size means nothing under another matrix.
        self.metric = as_metric(inverse_mass_matrix)

    def step_sizes(self, position: Tensor) -> Tensor:
        """[chains], in float64 on the position's device."""
        if self.step_size.numel() not in (1, len(position)):
            raise ValueError(
                f"step_size has {self.step_size.numel()} entries for {len(position)} chains"
            )
        return self.step_size.to(position.device).expand(len(position))

    def adaptation(self, state: State, num_warmup: int) -> Adaptation:
        if self.target_acceptance is None:
            return Adaptation(self)
        return WindowAdaptation(self, state, num_warmup)

    def after_window(self, log_step: Tensor, moments: Moments | None) -> Self:
        metric = self.metric if moments is None else moments.metric(self.metric)
        if metric is not self.metric:
            # No coordinate's step may shrink with its variance. Tuning soon shortens a long step,
            # but under a high target it lengthens a short one very slowly.
            shrinkage = (_variances(self.metric) / _variances(metric)).max()
            log_step = log_step + shrinkage.clamp(min=1).log() / 2
        return self.replace(step_size=pooled(log_step), metric=metric)


class WindowAdaptation(Adaptation):
    """Dual averaging of each chain's step size, begun again in each window."""

    sampler: Tunable

    def __init__(self, sampler: Tunable, state: State, num_warmup: int) -> None:
        self.sampler = sampler
        self.windows = windows(num_warmup, len(state.position), sampler.learns is not None)
        self._open(state)

    def _open(self, state: State) -> None:
        self.t, (self.length, learns, self.gain) = 0, self.windows.pop(0)
        self.centre = self.average = self.sampler.step_sizes(state.position).log()
        self.error = torch.zeros_like(self.centre)
        self.moments = Moments(state.position, self.sampler.learns == "dense") if learns else None

    def update(self, state: State, info: Info) -> None:
        self.t += 1
        shortfall = self.sampler.target_acceptance - info.acceptance  # type: ignore[operator]
        log_step, self.error, self.average = dual_average(
            self.t, shortfall, self.centre, self.error, self.average, self.gain
        )
        if self.moments is not None:
            self.moments.add(state.position[:, None])
        if self.t < self.length:
            self.sampler = self.sampler.replace(step_size=log_step.exp())
            return
        self.sampler = self.sampler.after_window(self.average, self.moments)
        if self.windows:
            self._open(state)
