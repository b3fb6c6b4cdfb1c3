"""One program for each chain, which branches on its own scalars and sweeps over D in tiles.

Every thread reads the scalars and may read entries that another wrote, so a barrier ends each
sweep and surrounds each write of a scalar.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._triton import launch
from ..philox.triton import normals, uniforms
from . import layout

_ROWS = (layout.OTHER, layout.CANDIDATE, layout.SAMPLE, layout.STACK)
OTHER, CANDIDATE, SAMPLE, STACK = map(tl.constexpr, _ROWS)
DIVERGENCE = tl.constexpr(layout.DIVERGENCE)
SCALARS, STATISTICS = (tl.constexpr(len(x._fields)) for x in (layout.Scalars, layout.Statistics))
(
    TRANSITIONS, TICK, LEAVES, DIRECTION, ENERGY, WEIGHT, SUBTREE_WEIGHT, ACCEPTANCE,
    SAMPLE_LOG_PROB, SAMPLE_ENERGY, CANDIDATE_LOG_PROB, CANDIDATE_ENERGY,
    STEP_SIZE, CENTRE, ERROR, AVERAGE, GAIN,
) = map(tl.constexpr, range(len(layout.Scalars._fields)))  # fmt: skip


@triton.jit
def _set(to, value):
    tl.debug_barrier()
    tl.store(to, value)
    tl.debug_barrier()


@triton.jit
def _add(to, value):
    total = tl.load(to) + value
    _set(to, total)
    return total


@triton.jit
def _copy(to, source, count, TILE: tl.constexpr):
    for start in range(0, count, TILE):
        i = start + tl.arange(0, TILE)
        tl.store(to + i, tl.load(source + i, i < count), i < count)
    tl.debug_barrier()


@triton.jit
def _log_add_exp(x, y):
    return tl.maximum(x, y) + tl.log(1 + tl.exp(-tl.abs(x - y)))


@triton.jit
def _height(count):
    """The number of trailing zeros of a positive count."""
    height = count * 0
    while (count >> height) & 1 == 0:
        height += 1
    return height


@triton.jit
def _plant(tree, i, D, momentum):
    """Start a subtree's entries i at a leaf, and return their kinetic energy."""
    for row in tl.static_range(3):
        tl.store(tree + row * D + i, momentum, i < D)
    wide = tl.where(i < D, momentum, 0).to(tl.float64)
    return tl.sum(wide * wide) / 2


@triton.jit
def _merge(earlier, later, D, TILE: tl.constexpr):
    """Extend `later` back over `earlier`, and tell whether they make a U-turn."""
    zero = tl.full((), 0, later.dtype.element_ty)
    d0, d1, d2, d3, d4, d5 = zero, zero, zero, zero, zero, zero
    for start in range(0, D, TILE):
        i = start + tl.arange(0, TILE)
        a_first, b_first = tl.load(earlier + i, i < D, 0), tl.load(later + i, i < D, 0)
        a_last, b_last = tl.load(earlier + D + i, i < D, 0), tl.load(later + D + i, i < D, 0)
        a_sum, b_sum = tl.load(earlier + 2 * D + i, i < D, 0), tl.load(later + 2 * D + i, i < D, 0)
        whole, left, right = a_sum + b_sum, a_sum + b_first, a_last + b_sum
        d0, d1 = d0 + tl.sum(whole * a_first), d1 + tl.sum(whole * b_last)
        d2, d3 = d2 + tl.sum(left * a_first), d3 + tl.sum(left * b_first)
        d4, d5 = d4 + tl.sum(right * a_last), d5 + tl.sum(right * b_last)
        tl.debug_barrier()
        tl.store(later + i, a_first, i < D)
        tl.store(later + 2 * D + i, whole, i < D)
    tl.debug_barrier()
    return ((d0 > 0) & (d1 > 0) & (d2 > 0) & (d3 > 0) & (d4 > 0) & (d5 > 0)) == 0


@triton.jit
def _add_leaf(s, v, x, g, log_prob, leaf_choice, subtree_choice, max_depth, D, TILE: tl.constexpr):
    """Whether the tree has ended, has diverged, and has met a non-finite energy."""
    leaves = _add(s + LEAVES, 1).to(tl.int64)
    height, energy = _height(leaves), -log_prob
    tree = v + (STACK + 3 * height) * D
    half = (tl.load(s + DIRECTION) * tl.load(s + STEP_SIZE) / 2).to(v.dtype.element_ty)
    for start in range(0, D, TILE):
        i = start + tl.arange(0, TILE)
        momentum = tl.load(v + i, i < D, 0) + half * tl.load(g + i, i < D, 0)
        tl.debug_barrier()
        tl.store(v + i, momentum, i < D)
        energy += _plant(tree, i, D, momentum)
    tl.debug_barrier()
    weight, nonfinite = tl.load(s + ENERGY) - energy, (tl.abs(energy) < float("inf")) == 0
    divergent = nonfinite | (weight < -DIVERGENCE)
    ended = divergent
    if divergent == 0:
        _add(s + ACCEPTANCE, tl.exp(tl.minimum(weight, 0)))
        subtree = _log_add_exp(tl.load(s + SUBTREE_WEIGHT), weight)
        _set(s + SUBTREE_WEIGHT, subtree)
        if leaf_choice < tl.exp(weight - subtree):
            _copy(v + CANDIDATE * D, x, D, TILE)
            _copy(v + (CANDIDATE + 1) * D, g, D, TILE)
            _set(s + CANDIDATE_LOG_PROB, log_prob)
            _set(s + CANDIDATE_ENERGY, energy)
        below = height * 0
        while (below < height) & (ended == 0):
            if leaves == 2 << below:
                total = tl.load(s + WEIGHT)
                if subtree_choice < tl.exp(subtree - total):
                    _copy(v + SAMPLE * D, v + CANDIDATE * D, 2 * D, TILE)
                    _set(s + SAMPLE_LOG_PROB, tl.load(s + CANDIDATE_LOG_PROB))
                    _set(s + SAMPLE_ENERGY, tl.load(s + CANDIDATE_ENERGY))
                _set(s + WEIGHT, _log_add_exp(total, subtree))
            ended = _merge(v + (STACK + 3 * below) * D, tree, D, TILE)
            below += 1
    return ended | (height == max_depth), divergent, nonfinite


@triton.jit
def _finish(s, record, divergent, nonfinite, thin, target):
    t, steps = _add(s + TRANSITIONS, 1), tl.load(s + LEAVES) - 1
    acceptance = tl.load(s + ACCEPTANCE) / steps
    _set(s + LEAVES, 0)
    _set(record, tl.load(s + SAMPLE_LOG_PROB))
    _set(record + 1, tl.load(s + SAMPLE_ENERGY))
    _add(record + 2, acceptance / thin)
    _add(record + 3, divergent.to(tl.float64))
    _add(record + 4, nonfinite.to(tl.float64))
    _add(record + 5, steps)
    if target > 0:
        error = _add(s + ERROR, (target - acceptance - tl.load(s + ERROR)) / (t + 10))
        log_step = tl.load(s + CENTRE) - tl.load(s + GAIN) * tl.sqrt(t) * error
        log_step = tl.minimum(tl.maximum(log_step, -40), 40)
        _add(s + AVERAGE, (log_step - tl.load(s + AVERAGE)) * tl.exp(-0.75 * tl.log(t)))
        _set(s + STEP_SIZE, tl.exp(log_step))


@triton.jit
def _start_tree(s, v, key, chain, tick, D, TILE: tl.constexpr):
    energy = -tl.load(s + SAMPLE_LOG_PROB)
    for start in range(0, D, TILE):
        i = start + tl.arange(0, TILE)
        momentum = normals(key, chain, tick, start, TILE).to(v.dtype.element_ty)
        tl.store(v + i, momentum, i < D)
        energy += _plant(v + STACK * D, i, D, momentum)
    _copy(v + OTHER * D, v + SAMPLE * D, 2 * D, TILE)
    _set(s + ENERGY, energy)
    _set(s + SAMPLE_ENERGY, energy)
    _set(s + LEAVES, 1)
    _set(s + WEIGHT, 0)
    _set(s + ACCEPTANCE, 0)


@triton.jit
def _leap(s, v, x, g, out, choice, D, TILE: tl.constexpr):
    """The first half of a leapfrog step, from the end of the tree that is to grow."""
    leaves, before = tl.load(s + LEAVES).to(tl.int64), tl.load(s + DIRECTION)
    direction = before
    if leaves & (leaves - 1) == 0:
        direction = tl.where(choice < 0.5, -1, 1).to(tl.float64)
        _set(s + DIRECTION, direction)
        _set(s + SUBTREE_WEIGHT, -float("inf"))
    # The entries to swap between the ends, and to take from the other. A fresh tree starts there.
    swapped = tl.where((leaves > 1) & (direction != before), D, 0)
    taken = tl.where(leaves == 1, D, swapped)
    step = (direction * tl.load(s + STEP_SIZE)).to(v.dtype.element_ty)
    tree, other = v + (STACK + 3 * _height(leaves)) * D, v + OTHER * D
    for start in range(0, D, TILE):
        i = start + tl.arange(0, TILE)
        far, turn = i < taken, i < swapped
        near_x, near_g = tl.load(x + i, i < D, 0), tl.load(g + i, i < D, 0)
        from_x = tl.where(far, tl.load(other + i, far, 0), near_x)
        from_g = tl.where(far, tl.load(other + D + i, far, 0), near_g)
        first, last = tl.load(tree + i, turn, 0), tl.load(v + i, i < D, 0)
        momentum = tl.where(turn, first, last) + step / 2 * from_g
        tl.debug_barrier()
        tl.store(tree + i, last, turn)
        tl.store(tree + D + i, first, turn)
        tl.store(other + i, near_x, turn)
        tl.store(other + D + i, near_g, turn)
        tl.store(v + i, momentum, i < D)
        tl.store(out + i, from_x + step * momentum, i < D)


@triton.jit(do_not_specialize=["D", "max_depth", "slots", "thin"])
def _nuts_kernel(
    out, position, log_prob, gradient, vectors, scalars, draws, statistics, key,
    D, max_depth, slots, thin, target: tl.float64, TILE: tl.constexpr,
):  # fmt: skip
    chain, D = tl.program_id(0).to(tl.int64), tl.cast(D, tl.int64)
    s, v = scalars + chain * SCALARS, vectors + chain * (STACK + 3 * (max_depth + 1)) * D
    x, g, out = position + chain * D, gradient + chain * D, out + chain * D
    value, goal = tl.load(log_prob + chain).to(tl.float64), tl.full((), target, tl.float64)
    count, limit = tl.load(s + TRANSITIONS).to(tl.int64), tl.cast(slots, tl.int64) * thin
    tick = tl.load(s + TICK).to(tl.int64)
    leaf_choice, subtree_choice, direction_choice = uniforms(key, chain, tick)
    if (goal > 0) | (count < limit):
        _add(s + TICK, 1)
        if tl.load(s + LEAVES) == 0:
            _copy(v + SAMPLE * D, x, D, TILE)
            _copy(v + (SAMPLE + 1) * D, g, D, TILE)
            _set(s + SAMPLE_LOG_PROB, value)
        else:
            ended, divergent, nonfinite = _add_leaf(
                s, v, x, g, value, leaf_choice, subtree_choice, max_depth, D, TILE
            )
            if ended:
                slot = chain * slots + count // thin % slots
                _copy(draws + slot * D, v + SAMPLE * D, D, TILE)
                _finish(s, statistics + slot * STATISTICS, divergent, nonfinite, thin, goal)
                count += 1
    if (goal > 0) | (count < limit):
        if tl.load(s + LEAVES) == 0:
            _start_tree(s, v, key, chain, tick, D, TILE)
        _leap(s, v, x, g, out, direction_choice, D, TILE)
    else:
        _copy(out, v + SAMPLE * D, D, TILE)


def nuts_step(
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
    out: Tensor,
) -> None:
    chains, D = position.shape
    max_depth, tile = (vectors.shape[1] - layout.STACK) // 3 - 1, 64 if D <= 256 else 1024
    launch(
        _nuts_kernel, (chains,), out, position, log_prob, gradient, vectors, scalars, draws,
        statistics, key, D, max_depth, draws.shape[1], thin, target,
        TILE=tile, num_warps=1 if tile == 64 else 8,
    )  # fmt: skip
