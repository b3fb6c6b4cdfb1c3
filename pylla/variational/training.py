"""Stochastic ascent of the evidence lower bound."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from .._utils import checks
from ..data.batches import Batch
from ..data.chunks import Chunk, checked
from ..data.observations import without_ignored
from .noise import NoisyNetwork
from .problem import Problem

# How often a fit checks its loss, and scores itself on validation data.
_ROUNDS = 4
# Steps between two changes of the means' units, and the share of Adam's top speed that keeps one.
_WINDOW, _DRIFT = 50, 0.1

_DIVERGED = "the ELBO is not finite: lower lr"

# A KL divergence, and its gradients in the means and in their spread.
Divergence = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Family:
    """Independent Gaussian weights, whose means start at the trained weights.

    Attributes:
        spread: The free parameters that, with the means, decide the standard deviations.
        scale: Takes the means [P] and `spread`, and gives those standard deviations [P].
        kl: Takes the same, and gives the KL divergence from the prior and its gradients in them.
            By hand, they take a third of the passes over the weights that autograd does.
        unit: What a step of a mean is measured in, [P].
        least_unit: Takes the standard deviations, and gives what a unit may shrink to. With it,
            a unit grows while its mean keeps going one way, so no optimum is out of reach.
        warm_up: The share of the steps over which the KL term's weight rises from zero.
        anchored: Whether the prior or the units keep the means near the model's weights.
        prior: The precisions that the fit chose, if it chose any.
    """

    spread: Tensor
    scale: Callable[[Tensor, Tensor], Tensor]
    kl: Callable[[Tensor, Tensor], Divergence]
    unit: Tensor
    least_unit: Callable[[Tensor], Tensor] | None = None
    warm_up: float = 0.0
    anchored: bool = False
    prior: Tensor | None = None


class State(NamedTuple):
    mean: Tensor
    scale: Tensor
    noise: Tensor


class Trainer:
    """Adam on the means, their spread and log σ. The rate falls to zero over the second half."""

    def __init__(
        self, problem: Problem, family: Family, estimator: str, learn_noise: bool, lr: float
    ) -> None:
        self._problem, self._family, self._lr = problem, family, lr
        generator = torch.Generator(problem.linearizer.device).manual_seed(problem.seed)
        self._network = NoisyNetwork(problem.linearizer, estimator, generator)
        self._origin, self._unit, self._reach = problem.trained, family.unit, 0.0
        self._offset = torch.zeros_like(problem.trained, requires_grad=True)
        self._spread = family.spread.clone().requires_grad_()
        self._log_noise = problem.noise.detach().log().requires_grad_(learn_noise)
        free = [self._offset, self._spread, self._log_noise]
        self._adam = torch.optim.Adam(free, lr, (0.9, 0.99), fused=True)
        self.history: dict[str, list[float]] = {"objective": [], "val_nll": []}
        self.kept_last = True

    def _state(self) -> State:
        mean = self._origin.addcmul(self._unit, self._offset)
        return State(mean, self._family.scale(mean, self._spread), self._log_noise.exp())

    def _step(self, batch: Batch, kl_weight: float) -> Tensor:
        """Returns the negative ELBO for each example, as this batch estimates it."""
        problem, likelihood = self._problem, self._problem.likelihood
        mean, scale, noise = self._state()
        # An ignored row adds nothing to the loss, but counts in its batch's size, as it does in N.
        weight = problem.rows / (len(batch.y) * problem.temperature)
        gain, kept = weight / noise.detach().square(), without_ignored(likelihood, batch)

        def loss(f: Tensor, chunk: Chunk) -> Tensor:
            return gain * likelihood.loss(chunk.rows(f[None]), chunk.y).sum()

        kl, by_mean, by_spread = self._family.kl(mean.detach(), self._spread.detach())
        if kl_weight < 1:
            by_mean, by_spread = by_mean.mul_(kl_weight), by_spread.mul_(kl_weight)
        summed, by_scale, rows = noise.new_zeros(()), torch.zeros_like(scale), 0
        for chunk in checked(problem.linearizer, likelihood, [kept]) if len(kept.y) else []:
            parts = self._network.gradients(chunk.x, partial(loss, chunk=chunk), mean, scale)
            for total, part in zip((summed, by_mean, by_scale), parts, strict=True):
                total += part
            rows += len(chunk.y)
        fit = -weight * likelihood.log_likelihood(summed / gain, rows, problem.outputs, noise)
        self._spread.grad = by_spread
        torch.autograd.backward([mean, scale], [by_mean, by_scale])
        if fit.requires_grad:
            fit.backward()
        self._adam.step()
        self._adam.zero_grad()
        return (fit + kl).detach() / problem.rows

    @torch.no_grad()
    def _pace(self, step: int, steps: int) -> None:
        """Set this step's rate, and after each window the units."""
        if self._family.least_unit and step and step % _WINDOW == 0:
            self._origin, scale, _ = self._state()
            factor = (self._offset.abs() / (_DRIFT * self._reach)).clamp(0.5, 3)
            unit = (self._unit * factor).maximum(self._family.least_unit(scale))
            # Adam's averages are of gradients in the old units.
            moments, ratio = self._adam.state[self._offset], unit / self._unit
            moments["exp_avg"] *= ratio
            moments["exp_avg_sq"] *= ratio.square()
            self._unit, self._reach = unit, 0.0
            self._offset.zero_()
        self._adam.param_groups[0]["lr"] = rate = self._lr * min(1, 2 - 2 * step / steps)
        self._reach += rate

    def _snapshot(self) -> tuple[State, float]:
        state = State(*(part.detach() for part in self._state()))
        if not self._problem.validates:
            return state, 0.0
        self.history["val_nll"].append(score := self._problem.score(*state))
        return state, score

    def run(self, stream: Iterator[Batch], steps: int, progress_bar: bool) -> State:
        """The last state; with validation data, the best, which may be the first."""
        best, lowest = self._snapshot()
        warm_up, batches = self._family.warm_up * steps, enumerate(islice(stream, steps))
        with tqdm(total=steps, disable=not progress_bar) as bar:
            while len(self.history["objective"]) < steps:
                losses = []
                for step, batch in islice(batches, ceil(steps / _ROUNDS)):
                    self._pace(step, steps)
                    losses.append(self._step(batch, min(1, step / warm_up) if warm_up else 1))
                    if step % 16 == 0:
                        checks.require(losses[-1].isfinite(), _DIVERGED, FloatingPointError)
                        checks.poll_flags()
                    bar.update()
                self.history["objective"] += (values := torch.stack(losses)).tolist()
                state, score = self._snapshot()
                if not all(part.isfinite().all() for part in (values, *state)):
                    raise FloatingPointError(_DIVERGED)
                self.kept_last = score <= lowest
                if self.kept_last:
                    best, lowest = state, score
        return best
