"""What every sampler is: `init`, and `step` from a state to the next."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Generator, Tensor

from .diagnostics import unmixed_density

# Told of the transitions that every chain has made since it was last called.
Progress = Callable[[int], Any]
# Of `Info`'s fields, those that add up over the transitions behind a thinned draw.
COUNTS = ("divergent", "nonfinite", "num_steps")


class SamplingWarning(RuntimeWarning):
    """The draws may not follow the density."""


@dataclass(frozen=True)
class State:
    """Where all chains stand between two steps."""

    position: Any  # [chains, D]; under Gibbs, a dictionary of tensors [chains, ...]
    log_prob: Any = None  # [chains]
    gradient: Any = None  # [chains, D], where the sampler uses one


class Info(NamedTuple):
    """What happened in a transition. Each is [chains], or None where it has no meaning."""

    acceptance: Tensor  # its probability
    nonfinite: Tensor  # the proposal was rejected for a density or gradient that is not finite
    divergent: Tensor | None = None
    num_steps: Tensor | None = None  # gradients that this chain used
    energy: Tensor | None = None


class Trace(NamedTuple):
    """A run's record: draws [chains, draws, ...], and statistics [chains, draws] by name."""

    draws: Any
    statistics: dict[str, Tensor]


class Adaptation:
    """Tunes a sampler through its warm-up. This one leaves it as it is."""

    def __init__(self, sampler: "Sampler") -> None:
        self.sampler = sampler

    def update(self, state: Any, info: Info) -> None:
        """Learn from a transition, and set `sampler` to the one that is to make the next."""


class Sampler(ABC):
    """A Markov transition of all chains at once. Neither it nor a state is ever changed."""

    log_prob: Any = None
    replay = False  # whether a run may take its gradients from a tape

    @abstractmethod
    def init(self, position: Any) -> Any:
        """The state at this position, which is checked."""

    @abstractmethod
    def step(self, state: Any, generator: Generator) -> tuple[Any, Info]:
        """One transition, with randomness from a generator on the position's device."""

    def refresh(self, state: Any, position: Any) -> Any:
        """The state at this position after the density has changed, as it does under Gibbs."""
        return self.init(position)

    def adaptation(self, state: Any, num_warmup: int) -> Adaptation:
        return Adaptation(self)

    def observe(self, state: Any) -> Any:
        """What is kept as a draw: a tensor [chains, ...], or a dictionary of them."""
        return state.position

    def doubts(self, statistics: dict[str, Tensor], thin: int) -> list[str]:
        """Signs of trouble in a run, each with its remedy."""
        (chains, draws), doubts = statistics["acceptance"].shape, []
        if "divergent" in statistics and (count := int(statistics["divergent"].sum())):
            doubts.append(
                f"{count} of {chains * draws * thin} trajectories diverged: raise "
                "target_acceptance, or reparameterise the density."
            )
        if draws * thin >= 20 and (count := int((statistics["acceptance"].mean(1) < 1e-3).sum())):
            doubts.append(f"{count} of {chains} chains hardly moved: propose smaller steps.")
        if "log_prob" in statistics:
            doubts += unmixed_density(statistics["log_prob"])
        return doubts

    def replace(self, **attributes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def warm_up(
        self, state: Any, generator: Generator, num_warmup: int, progress: Progress
    ) -> tuple["Sampler", Any]:
        """The tuned sampler, and the state that the warm-up reached."""
        adaptation = self.adaptation(state, num_warmup)
        for _ in range(num_warmup):
            state, info = adaptation.sampler.step(state, generator)
            adaptation.update(state, info)
            progress(1)
        return adaptation.sampler, state

    def draw(
        self, state: Any, generator: Generator, num_draws: int, thin: int, progress: Progress
    ) -> tuple[Any, Trace]:
        """The state after `num_draws` × `thin` transitions, and their record."""
        draws: dict[Any, Tensor] = {}
        statistics: dict[str, Tensor] = {}
        for slot in range(num_draws):
            totals: dict[str, Tensor] = {}
            for _ in range(thin):
                state, info = self.step(state, generator)
                for name, value in zip(Info._fields, info, strict=True):
                    if value is not None:
                        summed = name in totals and name != "energy"
                        totals[name] = totals[name].double() + value if summed else value
                progress(1)
            if state.log_prob is not None:
                totals["log_prob"] = state.log_prob
            seen = self.observe(state)
            _keep(draws, seen if isinstance(seen, dict) else {None: seen}, slot, num_draws)
            _keep(statistics, totals, slot, num_draws)
        statistics["acceptance"] = statistics["acceptance"] / thin
        return state, Trace(draws.get(None, draws), statistics)


def _keep(record: dict[Any, Tensor], values: dict[Any, Tensor], slot: int, slots: int) -> None:
    for name, value in values.items():
        if not slot:
            record[name] = value.new_empty(len(value), slots, *value.shape[1:])
        record[name][:, slot] = value
