"""The bookkeeping of the No-U-Turn sampler between two gradients, for every chain at once.

Each chain is a state machine that adds one leaf to its own tree for each call, and begins its next
tree in the very call that ends one, so none waits for another. The mass matrix is the identity.

The tree is a binary counter. Leaf n, counted from 0 at the start, finishes a subtree whose height
is the number of n's trailing ones. It is planted at that level of a stack and extended back over
each lower level in turn. Every such merge checks for a U-turn over the whole, and over each half
with the nearest leaf of the other. When n + 1 is a power of two the tree has doubled, and the last
merge is with the old tree. Leaves are picked in proportion to exp(−energy) within a subtree, and
with a bias toward the new half at each doubling (Betancourt, 2017).
"""

import torch
from torch import Tensor

from .._op import check_floats, define
from ..philox import check_key
from .layout import MAX_DEPTH, STACK, Scalars, Statistics, Trees


def _allocate(
    position: Tensor,
    log_prob: Tensor,
    gradient: Tensor,
    vectors: Tensor,
    scalars: Tensor,
    draws: Tensor,
    statistics: Tensor,
    key: Tensor,
    thin: int,
    target: float,
) -> Tensor:
    check_floats("nuts_step", position, gradient, vectors, draws)
    check_floats("nuts_step", position, log_prob, scalars, statistics, same_dtype=False)
    check_key("nuts_step", key, position)
    shape = position.shape
    if len(shape) != 2 or gradient.shape != shape or log_prob.shape != shape[:1]:
        raise ValueError(
            "nuts_step takes position and gradient [chains, D] and log_prob [chains], got "
            f"{list(shape)}, {list(gradient.shape)} and {list(log_prob.shape)}"
        )
    if not (
        vectors.ndim == draws.ndim == 3
        and vectors.shape[::2] == draws.shape[::2] == shape
        and STACK + 6 <= vectors.shape[1] <= STACK + 3 * (MAX_DEPTH + 1)
        and scalars.shape == (shape[0], len(Scalars._fields))
        and statistics.shape == (shape[0], max(1, draws.shape[1]), len(Statistics._fields))
        and scalars.dtype == statistics.dtype == torch.float64
        and all(x.is_contiguous() for x in (vectors, scalars, draws, statistics))
    ):
        raise ValueError(
            f"nuts_step takes the trees that Trees.start makes for positions {list(shape)}, with a "
            f"depth of 1 to {MAX_DEPTH}, got {list(vectors.shape)} and {list(draws.shape)}"
        )
    if thin < 1 or not 0 <= target < 1:
        raise ValueError(f"nuts_step needs thin ≥ 1 and target in [0, 1), got {thin} and {target}")
    return position.new_empty(shape)


_op = define(
    __name__,
    "nuts_step(Tensor position, Tensor log_prob, Tensor gradient, Tensor(a!) vectors, "
    "Tensor(b!) scalars, Tensor(c!) draws, Tensor(d!) statistics, Tensor key, int thin, "
    "float target) -> Tensor",
    _allocate,
)


def nuts_step(
    position: Tensor,
    log_prob: Tensor,
    gradient: Tensor,
    trees: Trees,
    key: Tensor,
    thin: int = 1,
    target: float = 0.0,
) -> Tensor:
    """Take in the density at `position` [chains, D], and return where it is needed next.

    The first call gets the chains' start, and each later one the position that the last returned,
    always with the same key. Every `thin` transitions fill a slot of the trees' record, and a chain
    whose slots are full stays at its last draw. With a `target` acceptance, chains instead adapt
    their step sizes and never stop: they fill their slots again from the first.
    """
    here = position.contiguous(), log_prob.contiguous(), gradient.contiguous()
    with torch.no_grad():
        return _op(*here, *trees, key, thin, target)
