"""Densities that raise where they are not defined, as those of torch.distributions do.

An early leapfrog step can make exp(log σ) zero, and torch then refuses the whole batch. That should
reject one chain's proposal, as a NaN does, and not end the run.
"""

from collections.abc import Callable
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor

from .density import value_and_grad


def _out_of_domain(error: Exception) -> bool:
    *_, (frame, _) = walk_tb(error.__traceback__)
    validates = frame.f_globals.get("__name__") == "torch.distributions.distribution"
    return isinstance(error, torch.linalg.LinAlgError) or (
        validates and isinstance(error, ValueError)
    )


class Domain:
    """`log_prob`, but NaN in the chains for which it fails a distribution's or a factoring's check.

    Args:
        inside: A position of every chain at which it is defined.
        differentiated: What gives its gradient, if autograd does not.
    """

    def __init__(self, log_prob: Any, inside: Tensor, differentiated: Any = None) -> None:
        self.log_prob, self.inside = log_prob, inside
        self.differentiated = differentiated or log_prob

    def __call__(self, position: Tensor, *batch: Any) -> Tensor:
        return self._within(lambda x: (self.log_prob(x, *batch), None), position, batch)[0]

    def value_and_grad(self, position: Tensor, *batch: Any) -> tuple[Tensor, Tensor]:
        return self._within(
            lambda x: value_and_grad(self.differentiated, x, *batch), position, batch
        )

    def _within(self, evaluate: Callable[..., Any], position: Tensor, batch: Any) -> Any:
        try:
            return evaluate(position)
        except Exception as error:
            if not _out_of_domain(error) or position.shape != self.inside.shape:
                raise
            if not self._defined(position, [], batch):
                raise
        outside = self._outside(position, list(range(len(position))), batch)
        values, gradient = evaluate(self._mixed(self.inside, position, outside))
        values = values.clone()
        values[outside] = torch.nan
        return values, gradient

    @staticmethod
    def _mixed(chosen: Tensor, others: Tensor, chains: list[int]) -> Tensor:
        """All the chains stay, since a density may hold data for each."""
        mixed = others.clone()
        mixed[chains] = chosen[chains]
        return mixed

    @torch.no_grad()
    def _defined(self, position: Tensor, chains: list[int], batch: Any) -> bool:
        try:
            self.log_prob(self._mixed(position, self.inside, chains), *batch)
        except Exception as error:
            if not _out_of_domain(error):
                raise
            return False
        return True

    def _outside(self, position: Tensor, chains: list[int], batch: Any) -> list[int]:
        """Those at fault, among chains of which some are."""
        if len(chains) == 1:
            return chains
        halves = chains[: len(chains) // 2], chains[len(chains) // 2 :]
        faulty = [half for half in halves if not self._defined(position, half, batch)]
        return [chain for half in faulty for chain in self._outside(position, half, batch)]
