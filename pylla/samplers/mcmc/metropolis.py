"""Metropolis-Hastings, which needs no gradient."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from ..._utils.sampling import normal_like
from ..adaptation.window import Tunable
from ..base import Info, Sampler, State
from ..density import LogProb, check_like, check_position, check_start, per_chain, value
from ..domain import Domain
from ..metric import InverseMass
from ..proposal import accept, select

# (x, generator) -> x', or (x', log q(x | x') − log q(x' | x)) unless q is symmetric.
Propose = Callable[[Tensor, Generator], Tensor | tuple[Tensor, Tensor]]


def _start(log_prob: LogProb, position: Tensor) -> State:
    check_start("log_prob", values := value(log_prob, position))
    return State(position, values)


def _check_independent(log_prob: LogProb, state: State, moved: Tensor) -> None:
    """Refuse a density that mixes chains: each would be judged by the others' proposals too."""
    if len(moved) == 1 or hasattr(log_prob, "value_and_grad"):
        return
    moved, own = torch.cat([state.position[:1], moved[1:]]), state.log_prob[0]
    change = (value(Domain(log_prob, state.position), moved)[0] - own).abs()
    # A density that is a random estimate changes in any case.
    if change > 64 * torch.finfo(own.dtype).eps * (1 + own.abs()) and all(
        torch.equal(value(log_prob, state.position), state.log_prob) for _ in range(8)
    ):
        raise ValueError(
            "log_prob's value for chain 0 depends on the other chains' positions. "
            "Give every sum or mean an axis, and keep the first."
        )


def _correct(
    log_prob: LogProb, state: State, position: Tensor, asymmetry: Tensor | int, generator: Generator
) -> tuple[State, Info]:
    proposed = State(position, value(log_prob, position))
    log_ratio = proposed.log_prob - state.log_prob + asymmetry
    nonfinite = ~proposed.log_prob.isfinite() | log_ratio.isnan()
    accepted, probability = accept(log_ratio, nonfinite, generator)
    return select(accepted, proposed, state), Info(probability, nonfinite)


class MetropolisHastings(Sampler):
    """The user's proposal, on positions [chains, ...] of any dtype.

    `propose(position, generator)` may change its argument. It returns the proposal x' and
    log q(x | x') − log q(x' | x) for each chain, or x' alone if q is symmetric.
    """

    def __init__(self, log_prob: LogProb, propose: Propose) -> None:
        self.log_prob, self.propose = log_prob, propose

    def init(self, position: Tensor) -> State:
        state = self.refresh(None, check_position(position, flat=False))
        trial = self._propose(state, Generator(position.device).manual_seed(0))[0]
        _check_independent(self.log_prob, state, trial)
        return state

    def refresh(self, state: State | None, position: Tensor) -> State:
        return _start(self.log_prob, position)

    def _propose(self, state: State, generator: Generator) -> tuple[Tensor, Tensor | int]:
        with torch.no_grad():
            proposed = self.propose(state.position.clone(), generator)
        asymmetry: Tensor | int = 0
        if isinstance(proposed, tuple):
            proposed, asymmetry = proposed[0], per_chain("propose", proposed[1], state.position)
        check_like("propose", proposed, state.position)
        return proposed, asymmetry

    def step(self, state: State, generator: Generator) -> tuple[State, Info]:
        return _correct(self.log_prob, state, *self._propose(state, generator), generator)


class RandomWalk(Tunable):
    """Metropolis with the proposal N(x, ε² M⁻¹)."""

    def __init__(
        self,
        log_prob: LogProb,
        *,
        step_size: float | Tensor = 1.0,
        inverse_mass_matrix: InverseMass = "diagonal",
        target_acceptance: float | None = 0.3,
    ) -> None:
        super().__init__(log_prob, step_size, inverse_mass_matrix, target_acceptance)

    def init(self, position: Tensor) -> State:
        state = self.refresh(None, position := check_position(position))
        _check_independent(self.log_prob, state, position + 0.25 * (1 + position.abs()))
        return state

    def refresh(self, state: State | None, position: Tensor) -> State:
        return _start(self.log_prob, position)

    def step(self, state: State, generator: Generator) -> tuple[State, Info]:
        position = state.position
        size = self.step_sizes(position).to(position)[:, None]
        move = self.metric.velocity(normal_like(position, generator))
        return _correct(self.log_prob, state, position.addcmul(size, move), 0, generator)
