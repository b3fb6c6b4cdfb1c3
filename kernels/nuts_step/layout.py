"""Where `nuts_step` keeps each chain's tree. csrc/kernels.h lists the same columns."""

from typing import NamedTuple

import torch
from torch import Tensor

# Rows of `vectors`. A point takes two, its position and its gradient: the end of the tree that is
# not growing, the pick of the unfinished subtree, and the pick of the tree. Each level of the stack
# takes three: the first and last momentum of a subtree of that height, and the sum of all of them.
MOMENTUM, OTHER, CANDIDATE, SAMPLE, STACK = 0, 1, 3, 5, 7
MAX_DEPTH = 30
# The rise in energy beyond which a trajectory has diverged.
DIVERGENCE = 1000.0


class Scalars(NamedTuple):
    """The columns of `scalars`."""

    transitions: Tensor  # finished so far
    tick: Tensor  # calls so far, which names the stream of random numbers
    leaves: Tensor  # of the tree, its start included; 0 before it is begun
    direction: Tensor
    energy: Tensor  # at the tree's start
    weight: Tensor  # log Σ exp(energy − a leaf's), without the unfinished subtree
    subtree_weight: Tensor
    acceptance: Tensor  # summed over the leaves
    sample_log_prob: Tensor
    sample_energy: Tensor
    candidate_log_prob: Tensor
    candidate_energy: Tensor
    step_size: Tensor
    centre: Tensor  # this and the next three are the state of `dual_average`
    error: Tensor
    average: Tensor
    gain: Tensor


class Statistics(NamedTuple):
    """The columns of `statistics`. The last four cover all the transitions behind a draw."""

    log_prob: Tensor
    energy: Tensor
    acceptance: Tensor
    divergent: Tensor
    nonfinite: Tensor
    num_steps: Tensor


class Trees(NamedTuple):
    """The memory that `nuts_step` works in. The last two tensors are its record."""

    vectors: Tensor  # [chains, STACK + 3 (max_depth + 1), D]
    scalars: Tensor  # [chains, Scalars], float64
    draws: Tensor  # [chains, slots, D]
    statistics: Tensor  # [chains, slots, Statistics], float64

    @classmethod
    def start(
        cls, like: Tensor, step_size: Tensor, max_depth: int, slots: int, gain: float = 0.0
    ) -> "Trees":
        """Trees not yet begun, for positions like `like` [chains, D] and step sizes [chains]."""
        chains, D = like.shape
        trees = cls(
            like.new_empty(chains, STACK + 3 * (max_depth + 1), D),
            like.new_zeros(chains, len(Scalars._fields), dtype=torch.float64),
            like.new_zeros(chains, slots, D),
            like.new_zeros(chains, slots, len(Statistics._fields), dtype=torch.float64),
        )
        columns = trees.columns()
        columns.step_size.copy_(step_size)
        columns.average.copy_(columns.centre.copy_(columns.step_size.log()))
        columns.gain.fill_(gain)
        return trees

    def columns(self) -> Scalars:
        return Scalars(*self.scalars.unbind(1))
