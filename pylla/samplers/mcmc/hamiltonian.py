"""Hamiltonian Monte Carlo with a fixed number of steps, and its one-step case."""

import torch
from torch import Generator, Tensor

from ..._utils.arguments import check_count
from ..._utils.sampling import normal_like, uniform_like
from ...kernels.nuts_step.layout import DIVERGENCE
from ..adaptation.window import Tunable
from ..base import Info, State
from ..density import LogProb, check_independent, check_position, check_start, value_and_grad
from ..metric import InverseMass
from ..proposal import accept, select
from .integrator import energy, leapfrog


class Hamiltonian(Tunable):
    """A sampler whose state holds the gradient."""

    def init(self, position: Tensor) -> State:
        state = self.refresh(None, check_position(position))
        check_independent(self.log_prob, state.position)
        return state

    def refresh(self, state: State | None, position: Tensor) -> State:
        values, gradient = value_and_grad(self.log_prob, position)
        check_start("log_prob", values)
        check_start("the gradient of log_prob", gradient)
        return State(position, values.clone(), gradient.clone())


class HMC(Hamiltonian):
    """`num_steps` leapfrog steps, and the Metropolis correction.

    Each trajectory's step size is off by up to the fraction `jitter`, so that none keeps returning
    to its start.
    """

    def __init__(
        self,
        log_prob: LogProb,
        *,
        num_steps: int = 16,
        step_size: float | Tensor = 0.1,
        inverse_mass_matrix: InverseMass = "diagonal",
        target_acceptance: float | None = 0.8,
        jitter: float = 0.2,
        replay: bool = True,
    ) -> None:
        super().__init__(log_prob, step_size, inverse_mass_matrix, target_acceptance)
        self.replay = replay
        if not 0 <= jitter < 1:
            raise ValueError(f"jitter must be in [0, 1), got {jitter!r}")
        self.num_steps, self.jitter = check_count("num_steps", num_steps), jitter

    def step(self, state: State, generator: Generator) -> tuple[State, Info]:
        size = self.step_sizes(state.position)
        if self.jitter:
            size = size * (1 - self.jitter + 2 * self.jitter * uniform_like(size, generator))
        size, momentum = size.to(state.position)[:, None], normal_like(state.position, generator)
        before = energy(state, momentum)
        end, momentum = leapfrog(self.log_prob, self.metric, state, momentum, size, self.num_steps)
        after = energy(end, momentum)
        nonfinite, fall = ~after.isfinite(), before - after
        accepted, probability = accept(fall, nonfinite, generator)
        return select(accepted, end, state), Info(
            probability,
            nonfinite,
            nonfinite | (fall < -DIVERGENCE),
            torch.full_like(probability, self.num_steps),
            torch.where(accepted, after, before),
        )


class MALA(HMC):
    """The Metropolis-adjusted Langevin algorithm, which proposes x + ε²/2 M⁻¹∇ + N(0, ε² M⁻¹)."""

    def __init__(
        self,
        log_prob: LogProb,
        *,
        step_size: float | Tensor = 0.1,
        inverse_mass_matrix: InverseMass = "diagonal",
        target_acceptance: float | None = 0.574,
        replay: bool = True,
    ) -> None:
        super().__init__(
            log_prob,
            num_steps=1,
            step_size=step_size,
            inverse_mass_matrix=inverse_mass_matrix,
            target_acceptance=target_acceptance,
            jitter=0.0,
            replay=replay,
        )

    def step(self, state: State, generator: Generator) -> tuple[State, Info]:
        state, info = super().step(state, generator)
        return state, Info(info.acceptance, info.nonfinite)
