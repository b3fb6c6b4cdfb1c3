"""Choosing VaLLA's inducing inputs, and the one output that each of them carries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._utils import inputs
from ...curvature.tangent_kernel.nystrom import Sample, one_output_each, sample_kernel
from ...data.batches import Batch
from ...data.observations import targets
from ...likelihoods import Likelihood
from ...linearize import Inputs, Linearizer, Packed
from ...linearize.factors import packed

# The centres are only a start, so a few steps do.
_LLOYD_STEPS = 4
# Inputs that cannot move are picked from so many times as many.
_CANDIDATES = 4


def is_movable(x: Inputs) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def jacobian(linearizer: Linearizer, locations: Sequence[Inputs], classes: Tensor) -> Packed:
    pairs = zip(locations, classes.split(list(map(inputs.count, locations))), strict=True)
    return packed.cat([one_output_each(linearizer, z, outputs) for z, outputs in pairs])


def anchors(
    linearizer: Linearizer, likelihood: Likelihood, batch: Batch, generator: torch.Generator
) -> Tensor:
    """The output that each example would carry: its class, at a random position that counts."""
    cost, (y, keep) = linearizer.footprint(batch.x), targets(linearizer, likelihood, batch)
    classes = likelihood.anchors(linearizer.blank_outputs(batch.x)[: len(y)], y)
    if cost.rows == 1:
        return classes
    priorities = torch.rand(len(batch.y), cost.rows, generator=generator, device="cpu")
    keep = torch.ones_like(priorities, dtype=torch.bool) if keep is None else keep.cpu()
    positions = (keep + priorities).argmax(1, keepdim=True)
    rows = (keep.flatten().cumsum(0).view(keep.shape) - 1).clamp(min=0).gather(1, positions)
    return positions[:, 0].to(classes.device) * cost.outputs + classes[rows[:, 0]]


def predicted_anchors(linearizer: Linearizer, likelihood: Likelihood, x: Inputs) -> Tensor:
    """The same without targets: the predicted class, at each position in turn."""
    cost, classes = linearizer.footprint(x), likelihood.anchors(linearizer.outputs(x), None)
    examples = torch.arange(inputs.count(x), device=classes.device)
    positions = examples % cost.rows
    return positions * cost.outputs + classes[examples * cost.rows + positions]


def _stratified(groups: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` distinct random rows, from each group in proportion to its size."""
    shuffled = torch.randperm(len(groups), generator=generator, device="cpu")
    by_group = shuffled[groups.cpu()[shuffled].argsort(stable=True)]
    return by_group[(2 * torch.arange(count, device="cpu") + 1) * len(groups) // (2 * count)]


def _kmeans(points: Tensor, groups: Tensor, seeds: Tensor) -> Tensor:
    """Lloyd's iteration from the rows `seeds`, each centre keeping to its own row's group."""
    centres, foreign = points[seeds], groups[:, None] != groups[seeds]
    served = ~foreign.all(1)
    offset = points.mean(0)  # distances by dot products lose their digits far from the origin
    points, centres = points[served] - offset, centres - offset
    barrier = points.new_zeros(len(points), len(seeds)).masked_fill_(foreign[served], torch.inf)
    nearest = seeds.new_empty(0, device=points.device)
    for _ in range(_LLOYD_STEPS):
        distances = (barrier + centres.square().sum(1)).addmm_(points, centres.T, alpha=-2)
        if nearest.equal(nearest := distances.min(1).indices):
            break
        counts = nearest.bincount(minlength=len(seeds))[:, None]
        # A product, since index_add is not reproducible on a GPU.
        sums = distances.zero_().scatter_(1, nearest[:, None], 1).T @ points
        centres = torch.where(counts > 0, sums / counts, centres)
    return centres + offset


def _greedy(kernel: Tensor, count: int) -> Tensor:
    """Rows that, one after another, explain the most of the other rows' variance."""
    left, floor = kernel.clone(), 1e-12 * kernel.diagonal() + torch.finfo(kernel.dtype).tiny
    chosen = torch.zeros(len(kernel), dtype=torch.bool, device=kernel.device)
    for _ in range(count):
        own = left.diagonal()
        gains = (torch.linalg.vecdot(left, left) - own.square()) / own
        best = gains.where(own > floor, 0).clamp(min=0).masked_fill(chosen, -1).argmax()
        chosen[best] = True
        if own[best] > floor[best]:
            column = left[best] * own[best].rsqrt()
            left.addr_(column, column, alpha=-1)
    return chosen.nonzero()[:, 0].cpu()


def _taken(pools: Sample, rows: Tensor) -> Sample:
    """Of rows that count through all the pools."""
    taken, start = [], 0
    for x, outputs in pools:
        if len(inside := rows[(rows >= start) & (rows < start + len(outputs))] - start):
            taken.append((inputs.take(x, inside), outputs[inside]))
        start += len(outputs)
    return taken


def choose(
    linearizer: Linearizer, strategy: str, pools: Sample, count: int, generator: torch.Generator
) -> Sample:
    """`count` inducing inputs and their outputs, from batches of rows and what they would carry."""
    (x, carried), outputs = pools[0], torch.cat([outputs for _, outputs in pools])
    if count > len(outputs):
        shape = " of one shape" * is_movable(x)
        raise ValueError(
            f"num_inducing is {count}, but the data has only {len(outputs)} rows{shape}"
        )
    classes = outputs % linearizer.count_outputs(x)
    if strategy == "random":
        return _taken(pools, _stratified(classes, count, generator))
    if isinstance(x, Tensor) and is_movable(x):
        rows = _stratified(classes, count, generator)
        centres = _kmeans(x.reshape(len(x), -1), classes, rows)
        return [(centres.view(count, *x.shape[1:]), carried[rows])]
    candidates = _taken(
        pools, _stratified(classes, min(len(outputs), _CANDIDATES * count), generator)
    )
    return _taken(candidates, _greedy(sample_kernel(linearizer, candidates)[0], count))
