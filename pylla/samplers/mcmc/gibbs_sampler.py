"""Gibbs sampling: named variables, updated a block at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Generator, Tensor

from ..base import Adaptation, Info, Sampler, State
from ..density import check_like, check_position, finite_chains, per_chain, rows
from ..domain import Domain
from .metropolis import MetropolisHastings

Values = dict[str, Tensor]
Names = str | tuple[str, ...]
# (every variable, generator) -> a draw of the block given the others.
Conditional = Callable[[Values, Generator], Any]
Updates = Mapping[Names, Conditional | Sampler] | Sequence[tuple[Names, Conditional | Sampler]]


@dataclass(frozen=True, kw_only=True)
class GibbsState(State):
    blocks: dict[int, Any]  # the states of the blocks that have a sampler
    infos: dict[int, Info]  # and their last transitions


def _pack(names: tuple[str, ...], sampler: Sampler, values: Values) -> Tensor:
    """The block as its sampler's position."""
    if isinstance(sampler, MetropolisHastings) and len(names) == 1:
        return values[names[0]]
    return torch.cat([rows(values[name]) for name in names], 1)


def _unpack(names: tuple[str, ...], position: Tensor, values: Values) -> Values:
    parts = rows(position).split([values[name][0].numel() for name in names], 1)
    return {
        name: part.reshape(values[name].shape).to(values[name].dtype)
        for name, part in zip(names, parts, strict=True)
    }


def _given(names: tuple[str, ...], sampler: Sampler, values: Values) -> Sampler:
    """The sampler, with its joint density as a function of the block alone."""

    def log_prob(position: Tensor, *batch: Any) -> Tensor:
        joint = sampler.log_prob(values | _unpack(names, position, values), *batch)
        return per_chain(f"the log_prob of block {names}", joint, position)

    return sampler.replace(log_prob=log_prob)


class Gibbs(Sampler):
    """One sweep through `updates`, on a dictionary of tensors [chains, ...] of any dtype.

    Each update pairs a variable's name, or a tuple of names, with either:

    - `conditional(values, generator)`, which returns a draw of them given the other values, and may
      make it in place; or
    - a sampler, whose `log_prob` takes the dictionary and which is tuned during the warm-up.

    A list of pairs may name a variable more than once. `keep(values)` gives the tensor or the
    dictionary of tensors [chains, ...] to record, in place of every variable.
    """

    def __init__(self, updates: Updates, *, keep: Callable[[Values], Any] | None = None) -> None:
        pairs = updates.items() if isinstance(updates, Mapping) else updates
        self.updates = [((n,) if isinstance(n, str) else tuple(n), u) for n, u in pairs]
        self.keep = keep
        if not self.updates:
            raise ValueError("updates is empty: pair each variable with a conditional or a sampler")
        for names, update in self.updates:
            if isinstance(update, type):
                raise TypeError(f"the update of {names} must be a sampler, not its class {update}")
            if not callable(getattr(update, "log_prob", update)):
                raise TypeError(
                    f"the update of {names} must be a function of (values, generator), or a "
                    f"sampler whose log_prob is a function of the values, got {update!r}"
                )

    def _samplers(self) -> dict[int, tuple[tuple[str, ...], Sampler]]:
        return {i: (n, u) for i, (n, u) in enumerate(self.updates) if isinstance(u, Sampler)}

    def init(self, position: Values) -> GibbsState:
        if not isinstance(position, Mapping):
            raise TypeError(
                f"init must be a dictionary of tensors [chains, ...], got {type(position).__name__}"
            )
        values = {n: check_position(x, f"init[{n!r}]", flat=False) for n, x in position.items()}
        if missing := {name for names, _ in self.updates for name in names} - set(values):
            raise ValueError(f"init lacks {sorted(missing)}, which the updates name")
        if len(set((chains := {name: len(x) for name, x in values.items()}).values())) > 1:
            raise ValueError(f"every variable must have the same number of chains, got {chains}")
        blocks = {}
        for index, (names, sampler) in self._samplers().items():
            if len({values[name].is_floating_point() for name in names}) > 1:
                raise TypeError(f"block {names} mixes discrete and continuous variables: split it")
            blocks[index] = _given(names, sampler, values).init(_pack(names, sampler, values))
        return GibbsState(values, blocks=blocks, infos={})

    def step(self, state: GibbsState, generator: Generator) -> tuple[GibbsState, Info]:
        values, blocks, infos = dict(state.position), {}, {}
        for index, (names, update) in enumerate(self.updates):
            if isinstance(update, Sampler):
                sampler, position = _given(names, update, values), _pack(names, update, values)
                start = sampler.refresh(state.blocks[index], position)
                sampler = sampler.replace(log_prob=Domain(sampler.log_prob, position))
                blocks[index], infos[index] = sampler.step(start, generator)
                values = values | _unpack(names, blocks[index].position, values)
            else:
                drawn, infos[index] = _draw(names, update, values, generator)
                values = values | drawn
        return GibbsState(values, blocks=blocks, infos=infos), _overall(infos, list(blocks))

    def adaptation(self, state: GibbsState, num_warmup: int) -> Adaptation:
        return _BlockAdaptation(self, state, num_warmup)

    @torch.no_grad()
    def observe(self, state: GibbsState) -> Any:
        if self.keep is None:
            return state.position
        kept, like = self.keep(state.position), next(iter(state.position.values()))
        for x in kept.values() if isinstance(kept, dict) else [kept]:
            if not isinstance(x, Tensor) or x.shape[:1] != like.shape[:1]:
                raise ValueError(f"keep must return tensors [{len(like)}, ...], got {x!r}")
        return kept


@torch.no_grad()
def _draw(
    names: tuple[str, ...], conditional: Conditional, values: Values, generator: Generator
) -> tuple[Values, Info]:
    """A conditional's draw, in the chains where it is finite."""
    drawn = conditional(values | {name: values[name].clone() for name in names}, generator)
    drawn = drawn if isinstance(drawn, tuple) else (drawn,)
    if len(drawn) != len(names):
        raise ValueError(f"the conditional of {names} returned {len(drawn)} tensors")
    block = dict(zip(names, drawn, strict=True))
    for name, x in block.items():
        check_like(f"the conditional of {name!r}", x, values[name])
    finite = reduce(torch.logical_and, map(finite_chains, drawn))
    if not finite.all():
        block = {
            n: rows(x).where(finite[:, None], rows(values[n])).view_as(x) for n, x in block.items()
        }
    return block, Info(finite.double(), ~finite)


def _overall(infos: dict[int, Info], sampled: list[int]) -> Info:
    """The mean acceptance of the blocks with samplers, if any, and the sums of all counts."""

    def total(name: str) -> Any:
        counts = [x.double() for info in infos.values() if (x := getattr(info, name)) is not None]
        return reduce(torch.add, counts) if counts else None

    acceptance = torch.stack([infos[index].acceptance for index in sampled or infos]).mean(0)
    return Info(acceptance, total("nonfinite"), total("divergent"), total("num_steps"))


class _BlockAdaptation(Adaptation):
    def __init__(self, gibbs: Gibbs, state: GibbsState, num_warmup: int) -> None:
        self.gibbs = self.sampler = gibbs
        self.parts = {
            index: sampler.adaptation(state.blocks[index], num_warmup)
            for index, (_, sampler) in gibbs._samplers().items()
        }
        self._assemble()

    def _assemble(self) -> None:
        updates = list(self.gibbs.updates)
        for index, part in self.parts.items():
            updates[index] = updates[index][0], part.sampler
        self.sampler = self.gibbs.replace(updates=updates)

    def update(self, state: GibbsState, info: Info) -> None:
        for index, part in self.parts.items():
            part.update(state.blocks[index], state.infos[index])
        self._assemble()
