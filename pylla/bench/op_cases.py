"""The shapes on which the ops are timed, each with its useful FLOPs and its dense definition.

A multiply-add is two FLOPs. The count is that of the cheapest order of contraction, and takes one
triangle of whatever is symmetric, however the op itself goes about it. Its products are direct
ones: minimal filtering, or a convolution's moments summed by lag, does the same work in fewer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import vjp, vmap

from .. import kernels
from ..kernels import Segment

F32, F64 = torch.float32, torch.float64
Segments = Sequence[Segment]


@dataclass(frozen=True)
class Case:
    """An op's call.

    Attributes:
        draw: From a function like `torch.randn` to the op's tensors.
        dense: The same result in plain PyTorch, from whole Jacobians where there are any.
        products: Their dtype.
        jacobian_entries: How many numbers those Jacobians hold.
        example_axes: The axes of the result that run over examples; a sum has none.
        shared_inputs: How many of the first tensors belong to no example.
    """

    draw: Callable[[Callable[..., Tensor]], list[Tensor]]
    op: Callable[..., Any]
    dense: Callable[..., Any]
    flops: float
    products: torch.dtype
    jacobian_entries: int = 0
    example_axes: tuple[int, ...] = ()
    shared_inputs: int = 0


def _triangle(n: int) -> int:
    return n * (n + 1) // 2


def _per_example(layer: Callable[..., Tensor], weight: Tensor, a: Tensor, g: Tensor) -> Tensor:
    """J [N, C, *weight's shape] of `layer(a[n], weight)`, by `torch.func`."""
    return vmap(lambda a, g: vmap(vjp(partial(layer, a), weight)[1])(g)[0])(a, g)


def _blocks(a: Tensor, g: Tensor, segments: Segments) -> list[Tensor]:
    """Each segment's dense [N, C, p]."""
    inputs = a.split([T * I for T, I, _ in segments], 1)
    outputs = g.split([T * O for T, _, O in segments], 2)
    blocks = [
        _per_example(F.linear, a.new_zeros(O, I), x.unflatten(1, (T, I)), y.unflatten(2, (T, O)))
        if I
        else y
        for (T, I, O), x, y in zip(segments, inputs, outputs, strict=True)
    ]
    return [block.flatten(2) for block in blocks]


def _factors(randn: Callable[..., Tensor], N: int, C: int, segments: Segments) -> list[Tensor]:
    A, G = sum(T * I for T, I, _ in segments), sum(T * O for T, _, O in segments)
    return [randn(N, A), randn(N, C, G)]


def _weights(segments: Segments) -> int:
    return sum(max(I, 1) * O for _, I, O in segments)


def _gram_flops(pairs: int, entries: int, rows: int, C: int, segments: Segments) -> int:
    """For a Gram of `entries` numbers, between `pairs` of examples, from `rows` rows of J."""
    total = 0
    for T, I, O in segments:
        if T == 1:
            total += pairs * I + entries * (O + bool(I))
        else:
            factored = pairs * T * T * (I + C * O) + entries * T * O
            total += min(factored, (rows * T + entries) * I * O)
    return 2 * total


def cross_gram(
    N: int, C: int, second: tuple[int, int] | None, segments: Segments, dtype: torch.dtype = F64
) -> Case:
    """`second` is (M, D), or None for the symmetric Gram."""
    sides = [(N, C), second] if second else [(N, C)]
    (M, D), rows = sides[-1], sum(map(prod, sides))
    pairs, entries = (N * M, N * C * M * D) if second else (_triangle(N), _triangle(N * C))

    def dense(*factors: Tensor) -> Tensor:
        J = [_blocks(a, g, segments) for a, g in zip(factors[::2], factors[1::2], strict=True)]
        return reduce(torch.add, map(partial(torch.tensordot, dims=([2], [2])), J[0], J[-1]))

    return Case(
        lambda randn: [x for n, c in sides for x in _factors(randn, n, c, segments)],
        lambda a1, g1, a2=None, g2=None: kernels.cross_gram(a1, g1, a2, g2, segments, dtype),
        dense,
        _gram_flops(pairs, entries, rows, min(C, D), segments),
        dtype,
        rows * _weights(segments),
        example_axes=(0, 2),
    )


def self_gram(N: int, C: int, segments: Segments, diagonal: bool) -> Case:
    def dense(a: Tensor, g: Tensor) -> Tensor:
        blocks = _blocks(a, g, segments)
        return reduce(torch.add, (J.norm(dim=2) ** 2 if diagonal else J @ J.mT for J in blocks))

    return Case(
        lambda randn: _factors(randn, N, C, segments),
        lambda a, g: kernels.self_gram(a, g, segments, diagonal, F64),
        dense,
        _gram_flops(N, N * (C if diagonal else _triangle(C)), N * C, C, segments),
        F64,
        N * C * _weights(segments),
        example_axes=(0,),
    )


def shared(
    op: str,
    N: int,
    C: int,
    channels: int,
    O: int,
    size: tuple[int, ...],
    k: int = 1,
    groups: int = 1,
    dtype: torch.dtype = F32,
) -> Case:
    """An op on a k × k convolution of a padded image, or on a linear layer over `size` tokens."""
    kernel, ones, positions = (k,) * len(size), (1,) * len(size), [s - k + 1 for s in size]
    T, I = prod(positions), channels // groups * prod(kernel)
    convolve = partial(getattr(F, f"conv{len(size)}d"), groups=groups)

    def draw(randn: Callable[..., Tensor]) -> list[Tensor]:
        """Laid out as a network leaves them: tokens width last, and g output by output."""
        if len(size) == 1:
            a, g = randn(N, T, channels).mT, randn(N, C, T, O).mT
        else:
            a, g = randn(N, channels, *size), randn(C, N, O, *positions).transpose(0, 1)
        tensors = [a] if op == "factor_moments" else [a, g]
        weights = [randn(O, I).abs()] if op == "weighted_squares" else []
        return [x.to(dtype) for x in (*weights, *tensors)]

    def call(*tensors: Tensor) -> Tensor:
        if op == "weighted_squares":  # `draw` puts the input that the examples share first
            tensors = *tensors[1:], tensors[0]
        return getattr(kernels, op)(*tensors, kernel, ones, ones, groups)

    def blocks(a: Tensor, g: Tensor) -> Tensor:
        return _per_example(convolve, a.new_zeros(O, channels // groups, *kernel), a, g).flatten(3)

    def moments(a: Tensor) -> Tensor:
        patches = (F.unfold(a, k) if k > 1 else a.flatten(2)).unflatten(1, (groups, I))
        return (patches @ patches.mT).sum(0)

    def squares(a: Tensor, g: Tensor) -> Tensor:
        return blocks(a, g).square().sum((0, 1))

    def compute_norms(a: Tensor, g: Tensor) -> Tensor:
        return blocks(a, g).square().sum((2, 3))

    def compute_variances(weights: Tensor, a: Tensor, g: Tensor) -> Tensor:
        return blocks(a, g).square().flatten(2) @ weights.flatten()

    entries = N * C * O * I
    if op == "form_block":
        return Case(draw, call, blocks, 2 * entries * T, dtype, entries, example_axes=(0,))
    if op == "weighted_squares":
        flops = 2 * entries * (T + 1)
        return Case(draw, call, compute_variances, flops, dtype, entries, (0,), shared_inputs=1)
    if op == "squared_norms":
        gram_multiply_adds = N * _triangle(T) * (groups * (I + C) + C * O)
        flops = 2 * min(entries * (T + 1), gram_multiply_adds)
        return Case(draw, call, compute_norms, flops, dtype, entries, (0,))
    if op == "squared_sum":
        return Case(draw, call, squares, 2 * entries * (T + 1), dtype, entries)
    return Case(draw, call, moments, 2 * groups * _triangle(I) * N * T, F64)


def outer_sum(N: int, C: int, layers: Sequence[tuple[int, int]]) -> Case:
    segments = [Segment(1, width, O) for I, O in layers for width in (I, 0)]
    widths = [(max(I, 1), O) for _, I, O in segments]
    # Pairs of inputs and of outputs. Outputs are summed over first, and both pairs of a segment
    # with itself are symmetric.
    pairs = [(_triangle(I), _triangle(O)) for I, O in widths]
    pairs += [(I * J, O * Q) for (I, O), (J, Q) in combinations(widths, 2)]

    def dense(a: Tensor, g: Tensor) -> Tensor:
        J = torch.cat(_blocks(a, g, segments), 2).flatten(0, 1)
        return J.T @ J

    return Case(
        lambda randn: _factors(randn, N, C, segments),
        lambda a, g: kernels.outer_sum(a, g, segments),
        dense,
        2 * N * sum(outputs * (C + inputs * (inputs > 1)) for inputs, outputs in pairs),
        F64,
        N * C * _weights(segments),
    )


def _inner(randn: Callable[..., Tensor], M: int) -> Tensor:
    root = randn(M, M).double()
    return root @ root.T / M


def _eye(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)


def gp_posterior(N: int, C: int, M: int, dtype: torch.dtype = F64) -> Case:
    def draw(randn: Callable[..., Tensor]) -> list[Tensor]:
        chol = torch.linalg.cholesky((inner := _inner(randn, M)) + _eye(inner))
        return [x.to(dtype) for x in (chol, randn(N, C, M), randn(N, C, C))]

    def dense(chol: Tensor, cross: Tensor, prior: Tensor) -> Tensor:
        solved = torch.linalg.solve(chol.tril(), cross.flatten(0, 1).T).T.view(cross.shape)
        return prior - solved @ solved.mT

    flops = N * C * M * M + 2 * N * _triangle(C) * M
    return Case(draw, kernels.gp_posterior, dense, flops, dtype, 0, (0,), shared_inputs=1)


def decoupled_kl(M: int) -> Case:
    def dense(inner: Tensor) -> tuple[Tensor, Tensor]:
        H = _eye(inner) + (inner + inner.T) / 2
        return (H.logdet() + H.inverse().trace() - M) / 2, torch.linalg.cholesky(H)

    return Case(lambda randn: [_inner(randn, M)], kernels.decoupled_kl, dense, 2 * M**3 / 3, F64)


_TABULAR = [Segment(1, 9, 50), Segment(1, 51, 50), Segment(1, 51, 1)]
_MLP = [Segment(1, 785, 200), Segment(1, 201, 200), Segment(1, 201, 10)]
_ODD = [Segment(1, 131, 67), Segment(1, 67, 37), Segment(1, 0, 37)]
_TOKENS = [Segment(4, 128, 64)]


def cases(rows: Callable[[int], int]) -> dict[str, dict[str, Case]]:
    """The "large", "small" and "untuned" cases. `rows` scales the examples of those that grow."""

    reductions = "weighted_squares", "squared_norms"

    def convolutions(
        ops: Sequence[str] = ("form_block", "squared_sum", "factor_moments", *reductions),
        **shapes: tuple[Any, ...],
    ) -> dict[str, Case]:
        return {f"{op}-{name}": shared(op, *sizes) for op in ops for name, sizes in shapes.items()}

    large = {
        "cross_gram-tabular": cross_gram(rows(2048), 1, (2000, 1), _TABULAR),
        "cross_gram-symmetric": cross_gram(min(rows(2000), 16_000), 1, None, _TABULAR),
        "cross_gram-mlp": cross_gram(rows(100), 10, (100, 1), _MLP),
        "cross_gram-tokens": cross_gram(rows(32), 10, (32, 10), _TOKENS),
        "self_gram-diagonal": self_gram(rows(2000), 10, _MLP, True),
        "self_gram-full": self_gram(rows(2000), 10, _MLP, False),
        **convolutions(
            lenet1=(rows(256), 9, 1, 6, (32, 32), 5),
            lenet2=(rows(256), 9, 6, 16, (14, 14), 5),
            resnet=(rows(16), 9, 32, 32, (18, 18), 3),
        ),
        **convolutions(
            reductions,
            stage1=(rows(8), 10, 16, 16, (34, 34), 3),
            stage3=(rows(16), 10, 64, 64, (10, 10), 3),
            # One cotangent, as for per-sample gradients.
            stage1_gradient=(rows(64), 1, 16, 16, (34, 34), 3),
            stage3_gradient=(rows(64), 1, 64, 64, (10, 10), 3),
            bert=(rows(4), 1, 768, 3072, (128,)),
            gpt=(rows(2), 1, 768, 768, (1024,)),
        ),
        "squared_sum-tokens": shared("squared_sum", rows(64), 1, 768, 768, (32,)),
        "factor_moments-outputs": shared("factor_moments", rows(2304), 1, 6, 1, (28, 28)),
        "factor_moments-rows": shared("factor_moments", 1, 1, 784, 1, (rows(512),)),
        "outer_sum-tabular": outer_sum(rows(2048), 1, [(8, 50), (50, 50), (50, 1)]),
        "outer_sum-classes": outer_sum(rows(512), 9, [(200, 10)]),
        "outer_sum-regression": outer_sum(rows(2048), 1, [(512, 1)]),
        "gp_posterior-tabular": gp_posterior(rows(2048), 1, 2000),
        "gp_posterior-lenet": gp_posterior(rows(256), 10, 1152),
        "decoupled_kl-valla": decoupled_kl(100),
        "decoupled_kl-large": decoupled_kl(500),
    }
    small = {
        "cross_gram-small": cross_gram(8, 1, (8, 1), _TABULAR),
        "self_gram-small": self_gram(8, 1, _TABULAR, True),
        **convolutions(small=(2, 2, 2, 2, (5, 5), 3)),
        "outer_sum-small": outer_sum(8, 1, [(3, 2)]),
        "gp_posterior-small": gp_posterior(8, 1, 20),
        "decoupled_kl-small": decoupled_kl(20),
    }
    untuned = {
        "cross_gram-odd": cross_gram(rows(211), 7, (173, 3), _ODD),
        "cross_gram-batch1": cross_gram(1, 10, (100, 1), _MLP),
        "cross_gram-float32": cross_gram(rows(100), 10, (100, 1), _MLP, F32),
        "self_gram-odd": self_gram(rows(1999), 7, _ODD, False),
        **convolutions(
            odd=(rows(13), 7, 13, 27, (19, 23), 3),
            batch1=(1, 9, 32, 32, (18, 18), 3),
            depthwise=(rows(16), 9, 64, 64, (30, 30), 3, 64),
            long=(rows(2), 2, 256, 256, (2048,)),
            float64=(rows(16), 9, 32, 32, (18, 18), 3, 1, F64),
        ),
        **convolutions(
            reductions,
            rotated=(rows(16), 10, 576, 64, (64,)),  # a convolution in a Kronecker eigenbasis
            gpt_medium=(rows(1), 1, 1024, 4096, (1024,)),
            lora=(rows(16), 1, 768, 8, (512,)),
            flat=(rows(256), 1, 784, 200, (1,)),
        ),
        "outer_sum-odd": outer_sum(rows(509), 3, [(13, 37), (37, 3)]),
        "gp_posterior-odd": gp_posterior(rows(211), 7, 331),
        "gp_posterior-batch1": gp_posterior(1, 10, 1152),
        "gp_posterior-float32": gp_posterior(rows(256), 10, 1152, F32),
        "decoupled_kl-odd": decoupled_kl(131),
    }
    return {"large": large, "small": small, "untuned": untuned}
