"""The No-U-Turn sampler: a loop of one gradient and one compiled op, with no chain waiting."""

import torch
from torch import Generator, Tensor

from ..._utils.arguments import check_count
from ...kernels.nuts_step import nuts_step
from ...kernels.nuts_step.layout import MAX_DEPTH, SAMPLE, Statistics, Trees
from ...kernels.philox import draw_key
from ..adaptation.window import Moments, windows
from ..base import Info, Progress, Sampler, State, Trace
from ..density import LogProb, value_and_grad
from ..metric import InverseMass
from .hamiltonian import Hamiltonian

# The most gradients between two reports of progress.
_STRIDE = 64
# The most draws of each chain that a window of the warm-up keeps for the mass matrix.
_WINDOW_DRAWS = 256
# The entries of the draws that are mapped back from z at a time, so that none is held twice.
_CHUNK = 2**20


class NUTS(Hamiltonian):
    """Multinomial NUTS, whose trees have at most 2^`max_depth` leaves.

    In `step` every chain makes one transition, so all wait for the longest tree. In `sample` each
    goes on to its next at once.
    """

    def __init__(
        self,
        log_prob: LogProb,
        *,
        max_depth: int = 10,
        step_size: float | Tensor = 0.1,
        inverse_mass_matrix: InverseMass = "diagonal",
        target_acceptance: float | None = 0.8,
        replay: bool = True,
    ) -> None:
        super().__init__(log_prob, step_size, inverse_mass_matrix, target_acceptance)
        self.replay = replay
        self.max_depth = check_count("max_depth", max_depth)
        if max_depth > MAX_DEPTH:
            raise ValueError(f"max_depth must be at most {MAX_DEPTH}, got {max_depth}")

    def _grow(
        self,
        state: State,
        generator: Generator,
        owed: Tensor | int,
        slots: int,
        thin: int,
        progress: Progress,
        target: float = 0.0,
        gain: float = 0.0,
    ) -> tuple[State, Trees]:
        """Run until each chain has made the transitions that it owes.

        The op works in z, where the position is start + L z and the mass is the identity.
        """
        start, metric, key = state.position, self.metric, draw_key(generator)
        trees = Trees.start(start, self.step_sizes(start), self.max_depth, slots, gain)
        made, z = trees.columns().transitions, torch.zeros_like(start)
        z = nuts_step(z, state.log_prob, metric.force(state.gradient), trees, key, thin, target)
        left = int((owed - made).max())
        while left > 0:
            # A call ends one tree at most, so none of these is wasted.
            for _ in range(min(left, _STRIDE)):
                values, gradient = value_and_grad(self.log_prob, start + metric.velocity(z))
                z = nuts_step(z, values, metric.force(gradient), trees, key, thin, target)
            before, left = left, int((owed - made).max())
            progress(before - left)
        group = max(1, _CHUNK // trees.draws[0].numel())
        for draws, origin in zip(trees.draws.split(group), start.split(group), strict=True):
            torch.add(
                origin[:, None], metric.velocity(draws.flatten(0, 1)).reshape_as(draws), out=draws
            )
        return self.refresh(state, start + metric.velocity(trees.vectors[:, SAMPLE])), trees

    def step(self, state: State, generator: Generator) -> tuple[State, Info]:
        state, trace = self.draw(state, generator, 1, 1, lambda _: None)
        info = Info(**{name: trace.statistics[name][:, 0] for name in Info._fields})
        return state, info._replace(
            nonfinite=info.nonfinite > 0, divergent=trace.statistics["divergent"][:, 0] > 0
        )

    def draw(
        self, state: State, generator: Generator, num_draws: int, thin: int, progress: Progress
    ) -> tuple[State, Trace]:
        state, trees = self._grow(state, generator, num_draws * thin, num_draws, thin, progress)
        return state, Trace(trees.draws, Statistics(*trees.statistics.unbind(2))._asdict())

    def doubts(self, statistics: dict[str, Tensor], thin: int) -> list[str]:
        full = (statistics["num_steps"] == thin * (2**self.max_depth - 1)).double().mean()
        doubts = super().doubts(statistics, thin)
        if full > 0.5:
            doubts.append(
                f"{full:.0%} of the trees stopped at max_depth={self.max_depth}, so the chains mix "
                "slowly: raise it, or give a better inverse_mass_matrix."
            )
        return doubts

    def warm_up(
        self, state: State, generator: Generator, num_warmup: int, progress: Progress
    ) -> tuple[Sampler, State]:
        """A window ends when its slowest chain has. The others carry on, and owe less in the next.

        Their unfinished trees are then dropped, which favours short ones and so would not do for
        draws that are kept.
        """
        if self.target_acceptance is None:
            return self, self._grow(state, generator, num_warmup, 1, num_warmup, progress)[0]
        sampler, owed = self, torch.zeros_like(state.log_prob, dtype=torch.float64)
        for length, learns, gain in windows(num_warmup, len(owed), self.learns is not None):
            owed += length
            slots = min(length, _WINDOW_DRAWS) if learns else 1
            state, trees = sampler._grow(
                state, generator, owed, slots, 1, progress, self.target_acceptance, gain
            )
            columns, moments = trees.columns(), None
            owed -= columns.transitions
            if learns:
                moments = Moments(state.position, self.learns == "dense")
                moments.add(trees.draws, columns.transitions)
            sampler = sampler.after_window(columns.average, moments)
        return sampler, state
