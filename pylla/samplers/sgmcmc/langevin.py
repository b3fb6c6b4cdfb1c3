"""Langevin dynamics on mini-batches. With no Metropolis correction, the step size biases them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import exp, inf
from typing import Any

import torch
from torch import Generator, Tensor

from ...kernels.langevin_step import langevin_step
from ...kernels.philox import draw_key
from ..base import Adaptation, Info, Sampler, State
from ..density import LogProb, check_independent, check_position, check_start, value_and_grad
from ..diagnostics import unmixed_density
from ..metric import Explicit, Identity, Metric, as_metric
from ..proposal import select

# A constant, or a function of the number of steps so far, the warm-up's included.
StepSize = float | Callable[[int], float]


@dataclass(frozen=True, kw_only=True)
class LangevinState(State):
    """Its log-density and gradient are estimates from the last batch."""

    memory: Tensor | None  # SGHMC's momentum, or the mean squared gradient
    batches: Iterator[Any]  # shared by a state and those that follow it
    steps: int = 0


def _cycle(batches: Iterable[Any]) -> Iterator[Any]:
    """Unlike itertools.cycle, this keeps no batch and lets a loader shuffle again."""
    count = 0
    while True:
        before = count
        for count, batch in enumerate(batches, before + 1):  # noqa: B007
            yield batch
        if count == before:
            raise ValueError(
                f"batches ran out after {count}. Pass a DataLoader, a list or an endless iterator."
            )


def _check_number(name: str, value: Any, *, zero: bool = False) -> float:
    if not (0 < value < inf or (zero and value == 0)):
        least = "at least 0" if zero else "positive"
        raise ValueError(f"{name} must be {least} and finite, got {value!r}")
    return float(value)


class SGLD(Sampler):
    """Stochastic-gradient Langevin dynamics: x + ε M⁻¹∇ + N(0, 2εT M⁻¹).

    `log_prob(position, batch)` estimates the whole log-density, so it scales the batch's likelihood
    up to the data set. `batches` is read again whenever it ends, and all chains share each batch.

    `prior_precision` δ multiplies the density by N(0, I / δ) within the update, which is quicker
    than autograd. The recorded log-density and gradient are then without that prior.
    """

    scheme, decay = "sgld", 0.0

    def __init__(
        self,
        log_prob: LogProb,
        batches: Iterable[Any],
        *,
        step_size: StepSize,
        temperature: float = 1.0,
        prior_precision: float = 0.0,
        inverse_mass_matrix: Tensor | Metric | None = None,
        replay: bool = True,
    ) -> None:
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise TypeError(f"batches must be iterable, such as a DataLoader, got {batches!r}")
        self.log_prob, self.batches, self.replay = log_prob, batches, replay
        self.step_size = step_size if callable(step_size) else _check_number("step_size", step_size)
        self.temperature = _check_number("temperature", temperature, zero=True)
        self.prior_precision = _check_number("prior_precision", prior_precision, zero=True)
        self.metric = as_metric(inverse_mass_matrix)

    def _force(self, position: Tensor, gradient: Tensor) -> Tensor:
        return self.metric.force(gradient.sub(position, alpha=self.prior_precision))

    def _first_memory(self, position: Tensor, gradient: Tensor) -> Tensor | None:
        return None

    def _decay(self, step_size: float) -> float:
        return self.decay

    def _evaluate(self, position: Tensor, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        values, gradient = value_and_grad(self.log_prob, position, batch)
        check_start("log_prob", values)
        check_start("the gradient of log_prob", gradient)
        return position, values.clone(), gradient.clone()

    def init(self, position: Tensor) -> LangevinState:
        position, batches = check_position(position), _cycle(self.batches)
        start = self._evaluate(position, batch := next(batches))
        check_independent(self.log_prob, position, batch)
        memory = self._first_memory(position, start[2])
        return LangevinState(*start, memory=memory, batches=batches)

    def refresh(self, state: LangevinState, position: Tensor) -> LangevinState:
        _, values, gradient = self._evaluate(position, next(state.batches))
        return replace(state, position=position, log_prob=values, gradient=gradient)

    def _move(self, state: LangevinState, generator: Generator) -> tuple[Tensor, Tensor | None]:
        size = self.step_size
        if callable(size):
            size = _check_number(f"step_size({state.steps})", size(state.steps))
        metric, position, gradient = self.metric, state.position, state.gradient
        rest = state.memory, draw_key(generator), size, self._decay(size), self.temperature
        diagonal = isinstance(metric, Explicit) and metric.matrix.ndim == 1
        if diagonal or isinstance(metric, Identity):
            root = metric.root(position) if isinstance(metric, Explicit) else None
            return langevin_step(self.scheme, position, gradient, *rest, root, self.prior_precision)
        move, memory = langevin_step(
            self.scheme, torch.zeros_like(position), self._force(position, gradient), *rest
        )
        return position + metric.velocity(move), memory

    def _after_rejection(self, state: LangevinState) -> LangevinState:
        return state

    def step(self, state: LangevinState, generator: Generator) -> tuple[LangevinState, Info]:
        position, memory = self._move(state, generator)
        values, gradient = value_and_grad(self.log_prob, position, batch := next(state.batches))
        moved = LangevinState(
            position, values, gradient, memory=memory, batches=state.batches, steps=state.steps + 1
        )
        # x − x is NaN unless x is finite.
        total = gradient.sum(1) + values
        finite = total - total == 0
        if not finite.all():
            moved = select(finite, moved, self._after_rejection(state))
            # The density may have reused the old gradient's memory, and a batch may be at fault.
            values, gradient = value_and_grad(self.log_prob, moved.position, batch)
            moved = replace(moved, log_prob=values, gradient=gradient.nan_to_num(0, 0, 0))
        return moved, Info(finite.double(), ~finite)

    def doubts(self, statistics: dict[str, Tensor], thin: int) -> list[str]:
        if count := int(statistics["nonfinite"].sum()):
            return [f"{count} steps met a non-finite density: lower step_size."]
        return unmixed_density(statistics["log_prob"])


class SGHMC(SGLD):
    """Stochastic-gradient HMC: a momentum that loses the fraction 1 − exp(−ε·friction) a step.

    With exact gradients, any stable step size leaves a Gaussian's covariance unbiased.
    """

    scheme = "sghmc"

    def __init__(
        self,
        log_prob: LogProb,
        batches: Iterable[Any],
        *,
        step_size: StepSize,
        friction: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(log_prob, batches, step_size=step_size, **options)
        self.friction = _check_number("friction", friction)

    def _first_memory(self, position: Tensor, gradient: Tensor) -> Tensor:
        return torch.zeros_like(gradient)

    def _decay(self, step_size: float) -> float:
        return exp(-step_size * self.friction)

    def _after_rejection(self, state: LangevinState) -> LangevinState:
        """The chain bounces, or it would run into the same wall again."""
        return replace(state, memory=-state.memory)  # type: ignore[operator]


class PreconditionedSGLD(SGLD):
    """SGLD whose steps are divided by the gradient's root mean square (Li et al., 2016).

    The mean forgets at the rate 1 − `decay` during the warm-up, and is then fixed: one that went on
    following the position would bias the draws at any step size.
    """

    scheme, decay = "psgld", 1.0

    def __init__(
        self,
        log_prob: LogProb,
        batches: Iterable[Any],
        *,
        step_size: StepSize,
        decay: float = 0.99,
        **options: Any,
    ) -> None:
        super().__init__(log_prob, batches, step_size=step_size, **options)
        if not 0 < decay < 1:
            raise ValueError(f"decay must be between 0 and 1, got {decay!r}")
        self.warmup_decay = decay

    def _first_memory(self, position: Tensor, gradient: Tensor) -> Tensor:
        # At a mode the gradient alone would ask for an enormous first step.
        return self._force(position, gradient).square() + 1

    def adaptation(self, state: LangevinState, num_warmup: int) -> Adaptation:
        return _Preconditioning(self, num_warmup)


class _Preconditioning(Adaptation):
    def __init__(self, sampler: PreconditionedSGLD, num_warmup: int) -> None:
        self.fixed, self.left = sampler, num_warmup
        self.sampler = sampler.replace(decay=sampler.warmup_decay)

    def update(self, state: LangevinState, info: Info) -> None:
        self.left -= 1
        if not self.left:
            self.sampler = self.fixed
