"""Every branch of the state machine, as a mask over the chains."""

import torch
from torch import Tensor

from ..philox.reference import normals, uniforms
from .layout import CANDIDATE, DIVERGENCE, MOMENTUM, OTHER, SAMPLE, STACK, Scalars


def dual_average(
    t: Tensor | int,
    shortfall: Tensor,
    centre: Tensor,
    error: Tensor,
    average: Tensor,
    gain: Tensor | float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log step size, `error` and `average` after the t-th transition, which fell so far short
    of the target acceptance (Hoffman and Gelman, 2014, whose γ is 1 / gain)."""
    error = error + (shortfall - error) / (t + 10)
    log_step = (centre - gain * t**0.5 * error).clamp(-40, 40)
    return log_step, error, average + (log_step - average) * t**-0.75


def _put(mask: Tensor, *assignments: tuple[Tensor, Tensor | float]) -> None:
    for target, value in assignments:
        target.copy_(torch.where(mask.view(-1, *[1] * (target.ndim - 1)), value, target))


def _kinetic(momentum: Tensor) -> Tensor:
    return momentum.double().square().sum(1) / 2


def _height(count: Tensor) -> Tensor:
    """The number of trailing zeros."""
    return (count & -count).clamp(min=1).double().log2().round().long()


def _turned(earlier: Tensor, later: Tensor) -> Tensor:
    (a_first, a_last, a_sum), (b_first, b_last, b_sum) = earlier.unbind(1), later.unbind(1)
    sums = torch.stack([a_sum + b_sum, a_sum + b_first, a_last + b_sum])
    ends = torch.stack([a_first, a_first, a_last, b_last, b_first, b_last]).unflatten(0, (2, 3))
    return ~((sums * ends).sum(-1) > 0).flatten(0, 1).all(0)


class _Chains:
    def __init__(self, here: Tensor, log_prob: Tensor, vectors: Tensor, scalars: Tensor) -> None:
        self.here, self.log_prob, self.s = here, log_prob.double(), Scalars(*scalars.unbind(1))
        self.index = torch.arange(len(here), device=here.device)
        self.momentum, self.stack = vectors[:, MOMENTUM], vectors[:, STACK:].unflatten(1, (-1, 3))
        self.other, self.candidate, self.sample = (
            vectors[:, row : row + 2] for row in (OTHER, CANDIDATE, SAMPLE)
        )

    def step(self) -> Tensor:
        return (self.s.direction * self.s.step_size).to(self.here.dtype)[:, None]

    def add_leaf(self, growing: Tensor, choices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which trees have ended, which of them by diverging, and which at a non-finite energy."""
        s = self.s
        s.leaves.add_(growing)
        leaves = s.leaves.long()
        height, doubled = _height(leaves), leaves & (leaves - 1) == 0
        _put(growing, (self.momentum, self.momentum + self.step() / 2 * self.here[:, 1]))
        energy = _kinetic(self.momentum) - self.log_prob
        weight, nonfinite = s.energy - energy, growing & ~energy.isfinite()
        divergent = nonfinite | (growing & (weight < -DIVERGENCE))

        alive = growing & ~divergent
        _put(
            alive,
            (s.acceptance, s.acceptance + weight.clamp(max=0).exp()),
            (s.subtree_weight, torch.logaddexp(s.subtree_weight, weight)),
        )
        _put(
            alive & (choices[0] < (weight - s.subtree_weight).exp()),
            (self.candidate, self.here),
            (s.candidate_log_prob, self.log_prob),
            (s.candidate_energy, energy),
        )
        tree = self.momentum[:, None].repeat(1, 3, 1)
        for below in range(max(height[alive].tolist(), default=0)):
            merging, earlier = alive & (below < height), self.stack[:, below]
            last = merging & doubled & (below == height - 1)
            _put(
                last & (choices[1] < (s.subtree_weight - s.weight).exp()),
                (self.sample, self.candidate),
                (s.sample_log_prob, s.candidate_log_prob),
                (s.sample_energy, s.candidate_energy),
            )
            _put(last, (s.weight, torch.logaddexp(s.weight, s.subtree_weight)))
            alive = alive & ~(merging & _turned(earlier, tree))
            _put(merging, (tree[:, 0], earlier[:, 0]), (tree[:, 2], tree[:, 2] + earlier[:, 2]))
        self.stack[self.index, height] = tree
        return growing & (~alive | (height == self.stack.shape[1] - 1)), divergent, nonfinite

    def finish(
        self, flags: tuple[Tensor, ...], draws: Tensor, statistics: Tensor, thin: int, target: float
    ) -> None:
        s, (ended, divergent, nonfinite) = self.s, flags
        steps = s.leaves - 1
        acceptance = s.acceptance / steps
        at = self.index[ended], (s.transitions.long() // thin % draws.shape[1])[ended]
        draws[at] = self.sample[ended, 0]
        record = [
            s.sample_log_prob,
            s.sample_energy,
            acceptance / thin,
            divergent,
            nonfinite,
            steps,
        ]
        rows = torch.stack(record, 1)[ended]
        rows[:, 2:] += statistics[at][:, 2:]
        statistics[at] = rows
        _put(ended, (s.transitions, s.transitions + 1), (s.leaves, 0.0))
        if target:
            log_step, error, average = dual_average(
                s.transitions, target - acceptance, s.centre, s.error, s.average, s.gain
            )
            _put(ended, (s.step_size, log_step.exp()), (s.error, error), (s.average, average))

    def start_trees(self, fresh: Tensor, noise: Tensor) -> None:
        s, energy = self.s, _kinetic(noise) - self.s.sample_log_prob
        _put(fresh, (self.momentum, noise), (self.stack[:, 0], noise[:, None]))
        _put(fresh, (self.other, self.sample), (s.energy, energy), (s.sample_energy, energy))
        _put(fresh, (s.leaves, 1.0), (s.weight, 0.0), (s.acceptance, 0.0))

    def leap(self, moving: Tensor, fresh: Tensor, choice: Tensor) -> Tensor:
        """The first half of a leapfrog step, from the end of the tree that is to grow."""
        s, leaves = self.s, self.s.leaves.long()
        doubling, direction = moving & (leaves & (leaves - 1) == 0), 1 - 2 * (choice < 0.5).double()
        flipped = doubling & ~fresh & (direction != s.direction)
        _put(doubling, (s.direction, direction), (s.subtree_weight, -torch.inf))
        at = self.index[flipped], _height(leaves)[flipped]
        self.stack[at] = self.stack[at][:, [1, 0, 2]]
        self.momentum[flipped] = self.stack[at][:, 1]
        start = self.here.clone()
        _put(fresh, (start, self.sample))
        _put(flipped, (start, self.other), (self.other, self.here))
        _put(moving, (self.momentum, self.momentum + self.step() / 2 * start[:, 1]))
        moved = start[:, 0] + self.step() * self.momentum
        return torch.where(moving[:, None], moved, self.sample[:, 0])


def nuts_step(
    position: Tensor,
    log_prob: Tensor,
    gradient: Tensor,
    vectors: Tensor,
    scalars: Tensor,
    draws: Tensor,
    statistics: Tensor,
    key: Tensor,
    thin: int,
    target: float,
) -> Tensor:
    chains = _Chains(torch.stack([position, gradient], 1), log_prob, vectors, scalars)
    s, limit = chains.s, torch.inf if target else draws.shape[1] * thin
    active, tick = s.transitions < limit, s.tick.long() % 2**32
    s.tick.add_(active)
    choices = uniforms(key, chains.index, tick)
    _put(active & (s.leaves == 0), (chains.sample, chains.here), (s.sample_log_prob, log_prob))
    chains.finish(chains.add_leaf(s.leaves > 0, choices), draws, statistics, thin, target)
    moving = s.transitions < limit
    fresh = moving & (s.leaves == 0)
    chains.start_trees(fresh, normals(key, chains.index, tick, position.shape[1]).to(position))
    return chains.leap(moving, fresh, choices[2])
