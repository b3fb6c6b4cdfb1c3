"""From a posterior's covariance or draws of its weights to those of the outputs, tile by tile."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .._utils import checks, inputs
from .._utils.memory import check_fits
from ..curvature.base import Extent, variances
from ..likelihoods.normal import draw_noise
from ..linearize import Form, Inputs, Jacobian, Linearizer, Tile
from ..linearize.factors import packed
from ..linearize.factors.jacobian import cat
from ..linearize.tiles import concatenated, parts
from ..linearize.trace_profile import Footprint
from .state import PosteriorState


class LinearisedOutputs(PosteriorState):
    @property
    @abstractmethod
    def _form(self) -> Form:
        """How `_covariance` takes Jacobians."""

    def _form_for(self, extent: Extent) -> Form:
        if extent == "variance":
            return self._form._replace(split=True)
        return self._form._replace(heads=False)

    @abstractmethod
    def _covariance(self, jacobian: Any, extent: Extent) -> Tensor:
        """The posterior covariance of a chunk's outputs, in float64."""

    def _begin(self, x: Inputs) -> tuple[Linearizer, Inputs]:
        linearizer = self._current()
        inputs.count(x)
        return linearizer, self._input(x)

    def _reduced(
        self, x: Inputs, extent: Extent, finish: Callable[[Tensor, Tensor], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Join what `finish` makes of each tile's outputs and their float64 covariance."""
        linearizer, x = self._begin(x)
        form, results = self._form_for(extent), []
        with linearizer.active():
            tiles = linearizer.tiles(x, None, form)
            if extent == "joint":
                size = linearizer.count_rows(x) * linearizer.count_outputs(x)
                nbytes = size * (8 * (3 * size + 2 * form.width) + 2 * linearizer.packed_bytes(x))
                what, grows = f"the joint covariance of {size:,} outputs", (size, "outputs", 2)
                check_fits(nbytes, linearizer.device, what, "pass fewer rows", grows)
                join: Any = packed.cat if form.packed else cat
                tiles = iter([Tile.whole(join(list(parts(tiles))))])
            for tile in tiles:
                covariance = tile.map(lambda part: self._covariance(part, extent))
                inputs.check_finite(variances(covariance), "the model's gradients")
                results.append(finish(tile.outputs, covariance))
            return [concatenated(list(part), 0) for part in zip(*results, strict=True)]

    @checks.defer_until_return
    def _moments(self, x: Inputs, extent: Extent) -> list[Tensor]:
        """The model's outputs [rows, C], and the float64 covariance of the uncertain ones."""
        return self._reduced(x, extent, lambda *both: both)

    def _gaussian(self, x: Inputs, extent: Extent) -> list[Tensor]:
        """The outputs' mean, the model's own variances if it gives any, and the covariance."""
        if extent == "marginal":
            linearizer, C = self._linearizer, self.n_outputs
            rows = inputs.count(x) * (1 if self.class_axis is None else self._footprint(x).rows)
            what, remedy = f"{rows:,} covariances of {C:,} outputs", "pass diagonal_output=True"
            nbytes = 2 * rows * C * C * linearizer.dtype.itemsize
            check_fits(nbytes, linearizer.device, what, remedy, (rows, "rows", 1))
        outputs, spread = self._reduced(x, extent, lambda f, spread: (f, spread.to(f.dtype)))
        means = list(outputs.chunk(1 + self.likelihood.paired, -1))
        if extent == "joint":
            return [*map(Tensor.flatten, means), spread.flatten(2).flatten(0, 1)]
        return self._shaped(x, [*means, spread])

    def _weight_draws(self, count: int, generator: torch.Generator | None) -> Iterator[Tensor]:
        """Groups [s, P] of draws of the linear model's weights, less their mean."""
        step = max(1, self._linearizer.memory_budget // (32 * self.n_params))

        def draw(*shape: int) -> Tensor:
            return draw_noise(shape, generator, torch.float64, self._linearizer.device)

        for done in range(0, count, step):
            yield self._colour(draw(min(step, count - done), self.n_params), draw)

    def _colour(self, noise: Tensor, more: Callable[..., Tensor]) -> Tensor:
        """Turn standard normal noise [S, P], and `more` of any shape, into such draws."""
        raise NotImplementedError

    def _footprint(self, x: Inputs) -> Footprint:
        with (linearizer := self._current()).active():
            return linearizer.footprint(x)

    def _draws_weights(self, x: Inputs, count: int) -> bool:
        """Whether pushing so many draws of the weights through J beats factorising covariances."""
        if self.class_axis is None:
            return 2 * count <= self.n_outputs
        cost = self._footprint(x)
        return 2 * count <= cost.outputs * (1 if cost.head else cost.rows)

    def _directions_of_draws(
        self, count: int, generator: torch.Generator | None
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Groups of draws of the weights: as rows [s, P], or as rows and what mixes them [s, K]."""
        dtype = self._linearizer.dtype
        return ((draws.to(dtype), None) for draws in self._weight_draws(count, generator))

    def _pushed_draws(
        self, x: Inputs, count: int, generator: torch.Generator | None, averaged: bool = False
    ) -> Tensor:
        """Draws [S, rows, K] of whole functions, at a cost that does not depend on K.

        If `averaged`, the mean [rows, K] of their inverse link, for which they are not all held.
        """
        linearizer, x = self._begin(x)

        def group(directions: Tensor, mixing: Tensor | None) -> Tensor:
            results = []
            for tile in linearizer.tiles(x, None, Form(count, onto=directions)):
                moves = tile.map(Jacobian.dense)
                moves = moves if mixing is None else moves @ mixing.T
                draws = self._mean(tile.outputs) + moves.movedim(2, 0)
                inputs.check_finite(draws, "the model's gradients")
                results.append(self.likelihood.inverse_link(draws).sum(0) if averaged else draws)
            return torch.cat(results, -2)

        with linearizer.active():
            groups = starmap(group, self._directions_of_draws(count, generator))
            return reduce(torch.add, groups) / count if averaged else torch.cat(list(groups))

    def _mean(self, outputs: Tensor) -> Tensor:
        return outputs.chunk(2, -1)[0] if self.likelihood.paired else outputs
