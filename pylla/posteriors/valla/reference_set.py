"""Rows on which a fit is judged again and again."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...curvature.tangent_kernel.decoupled import cross_gram
from ...data.observations import Observed
from ...linearize import Packed
from ...linearize.factors import packed


class Chunk(NamedTuple):
    """Examples with all that does not change while VaLLA trains."""

    jacobian: Packed
    y: Tensor
    mean: Tensor  # in float64
    prior: Tensor  # [N, C] or [N, C, C], at unit prior precision

    @classmethod
    def of(cls, observed: Observed, diagonal: bool) -> "Chunk":
        jacobian, y = observed
        return cls(jacobian, y, jacobian.outputs.double(), jacobian.self_gram(diagonal))

    def take(self, rows: slice) -> "Chunk":
        return Chunk(self.jacobian[rows], self.y[rows], self.mean[rows], self.prior[rows])


def joined(chunks: Iterable[Chunk], nbytes: int) -> Iterator[Chunk]:
    """Successive chunks, joined until their Jacobians take so many bytes."""
    run: list[Chunk] = []

    def flush() -> Chunk:
        jacobians, *rest = zip(*run, strict=True)
        run.clear()
        return Chunk(packed.cat(jacobians), *map(torch.cat, rest))

    for chunk in chunks:
        run.append(chunk)
        if sum(part.jacobian.nbytes for part in run) >= nbytes:
            yield flush()
    if run:
        yield flush()


class ReferenceSet:
    """The network is fixed, so the rows' Jacobians are kept if they fit `budget` bytes."""

    def __init__(self, observe: Callable[[], Iterator[Observed]], budget: int) -> None:
        self._observe, self._budget = observe, budget
        self._kept: list[tuple[Chunk, Tensor]] = []
        self._inducing: Packed | None = None

    def against(self, inducing: Packed, dtype: torch.dtype) -> Iterator[tuple[Chunk, Tensor]]:
        """Each chunk, with its K(X, Z)."""
        if self._kept:
            if inducing is not self._inducing:
                self._kept = [(c, cross_gram(c.jacobian, inducing, dtype)) for c, _ in self._kept]
            self._inducing = inducing
            yield from self._kept
            return
        kept: list[tuple[Chunk, Tensor]] = []
        room = self._budget
        for observed in self._observe():
            chunk, cross = (
                Chunk.of(observed, True),
                cross_gram(observed.jacobian, inducing, dtype),
            )
            room -= chunk.jacobian.nbytes + chunk.prior.nbytes + cross.nbytes
            kept = [*kept, (chunk, cross)] if room >= 0 else []
            yield chunk, cross
        self._kept, self._inducing = kept, inducing
