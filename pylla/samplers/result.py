"""Running a sampler, and what a run gives back."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor
from tqdm import tqdm

from .._utils.arguments import check_count
from .._utils.warn import warn
from .adaptation.window import Tunable
from .base import COUNTS, Sampler, SamplingWarning
from .diagnostics import unmixed_entry
from .domain import Domain
from .mcmc.gibbs_sampler import Gibbs
from .mcmc.metropolis import MetropolisHastings
from .replay import Replay

# Seconds before a run shows its progress.
_DELAY = 5
_ARVIZ_NAMES = {
    "log_prob": "lp",
    "acceptance": "acceptance_rate",
    "divergent": "diverging",
    "num_steps": "n_steps",
}


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The draws of a run, without its warm-up."""

    draws: Any  # [chains, draws, D]; under Gibbs, a dictionary of tensors [chains, draws, ...]
    statistics: dict[str, Tensor]  # each [chains, draws]: log_prob, and the fields of `Info`
    sampler: Sampler  # as the warm-up left it
    state: Any  # the last
    thin: int
    random_state: Tensor

    @property
    def acceptance_rate(self) -> Tensor:
        """Each chain's mean probability of acceptance."""
        return self.statistics["acceptance"].mean(1)

    @property
    def divergences(self) -> Tensor:
        """How many of each chain's trajectories diverged."""
        return self.statistics.get("divergent", 0 * self.statistics["nonfinite"]).sum(1)

    @property
    def nonfinite(self) -> Tensor:
        """How many of each chain's proposals met a density or gradient that is not finite."""
        return self.statistics["nonfinite"].sum(1)

    def __repr__(self) -> str:
        chains, draws = self.statistics["acceptance"].shape
        return (
            f"Result({type(self.sampler).__name__}, {chains} chains of {draws} draws, acceptance "
            f"{self.acceptance_rate.mean():.2f}, {self.divergences.sum()} divergent, "
            f"{self.nonfinite.sum()} non-finite)"
        )

    def extend(self, num_draws: int, *, progress_bar: bool = True) -> "Result":
        """A result with these draws and so many more, from where the chains stopped."""
        generator = Generator(self.statistics["acceptance"].device).set_state(self.random_state)
        more = _run(self.sampler, self.state, generator, 0, num_draws, self.thin, progress_bar)
        draws, statistics = _join(self.draws, more.draws), _join(self.statistics, more.statistics)
        return Result(draws, statistics, more.sampler, more.state, self.thin, more.random_state)

    def to_arviz(self, variables: Sequence[str] | Mapping[str, Tensor] | None = None) -> Any:
        """The run as ArviZ's data, for `arviz.summary`, `rhat`, `ess` and its plots.

        `variables` are D names for the position's entries, or tensors [chains, draws, ...] by name,
        such as the draws on their constrained scale.
        """
        import arviz

        if variables is None:
            variables = self.draws if isinstance(self.draws, dict) else {"x": self.draws}
        elif not isinstance(variables, Mapping):
            shape = self.draws.shape[2:] if isinstance(self.draws, Tensor) else None
            if shape != (len(variables),) or len(set(variables)) < len(variables):
                raise ValueError(
                    f"variables must name each entry of a position of shape {shape} once, or be a "
                    f"dictionary of tensors, got {variables!r}"
                )
            variables = dict(zip(variables, self.draws.unbind(2), strict=True))
        statistics = {_ARVIZ_NAMES.get(name, name): x for name, x in self.statistics.items()}
        if "diverging" in statistics:
            statistics["diverging"] = statistics["diverging"] > 0
        groups = {
            group: {name: x.numpy(force=True) for name, x in tensors.items()}
            for group, tensors in (("posterior", variables), ("sample_stats", statistics))
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[Mm]ore chains")
            # ArviZ 1 takes the groups as one dictionary.
            if arviz.__version__.startswith("0."):
                return arviz.from_dict(**groups)
            return arviz.from_dict(groups)


def _join(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {name: _join(x, second[name]) for name, x in first.items()}
    return torch.cat([first, second], 1)


@torch.inference_mode(False)
def _run(
    sampler: Sampler,
    state: Any,
    generator: Generator,
    num_warmup: int,
    num_draws: int,
    thin: int,
    progress_bar: bool,
) -> Result:
    total = num_warmup + check_count("num_draws", num_draws) * thin
    look: Any = {"desc": type(sampler).__name__, "unit": "step", "mininterval": _DELAY / 5}
    log_prob = sampler.log_prob
    if callable(log_prob) and not hasattr(log_prob, "value_and_grad"):
        replayed = Replay(log_prob) if sampler.replay and generator.device.type == "cpu" else None
        sampler = sampler.replace(log_prob=Domain(log_prob, state.position, replayed))
    with tqdm(total=total, delay=_DELAY, disable=not progress_bar, **look) as bar:
        if num_warmup:
            sampler, state = sampler.warm_up(state, generator, num_warmup, bar.update)
            _check_resolution(sampler, state)
        state, trace = sampler.draw(state, generator, num_draws, thin, bar.update)
    sampler = sampler.replace(log_prob=log_prob)
    statistics = {name: x.long() if name in COUNTS else x for name, x in trace.statistics.items()}
    doubts = sampler.doubts(statistics, thin)
    if not doubts and isinstance(sampler, Tunable) and not getattr(log_prob, "symmetric", False):
        doubts = unmixed_entry(trace.draws)
    for doubt in doubts:
        warn(doubt, SamplingWarning)
    return Result(trace.draws, statistics, sampler, state, thin, generator.get_state())


def _check_resolution(sampler: Sampler, state: Any) -> None:
    """Refuse a density so large that rounding hides the differences which decide acceptance."""
    if isinstance(sampler, Gibbs):
        for index, block in state.blocks.items():
            _check_resolution(sampler.updates[index][1], block)
    elif isinstance(sampler, Tunable | MetropolisHastings):
        size, dtype = state.log_prob.abs().min(), state.log_prob.dtype
        if size * torch.finfo(dtype).eps > 1:
            raise ValueError(
                f"log_prob is still ±{size:.2g} after the warm-up, where {dtype} cannot hold a "
                "difference of one. Sum it in float64, drop its constant, or start nearer the mode."
            )


def as_generator(seed: int | Generator, device: torch.device | str) -> Generator:
    if not isinstance(seed, Generator):
        return Generator(device).manual_seed(check_count("seed", seed, 0))
    if seed.device.type != torch.device(device).type:
        raise ValueError(f"the generator is on {seed.device}, but the chains are on {device}")
    return seed


@torch.inference_mode(False)
def sample(
    sampler: Sampler,
    init: Any,
    num_warmup: int = 500,
    num_draws: int = 500,
    seed: int | Generator = 0,
    *,
    thin: int = 1,
    progress_bar: bool = True,
) -> Result:
    """Tune any sampler for `num_warmup` transitions from `init`, then keep every `thin`-th state.

    A run shows its progress once it has taken five seconds.
    """
    num_warmup, thin = check_count("num_warmup", num_warmup, 0), check_count("thin", thin)
    state = sampler.init(init)
    position = state.position
    device = (next(iter(position.values())) if isinstance(position, dict) else position).device
    return _run(
        sampler, state, as_generator(seed, device), num_warmup, num_draws, thin, progress_bar
    )
