"""One list of cases and one dense float64 oracle for each op of pylla.kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import torch
import torch.nn.functional as F

from pylla import kernels
from pylla.kernels import Segment
from pylla.kernels._convolution import Convolution
from pylla.kernels.squared_norms.route import should_use_grams

_CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    name: str
    draw: Callable  # (randn) -> the op's tensors
    op: Callable  # (*tensors, dtype of the products) -> outputs
    oracle: Callable  # (*tensors) -> outputs
    triangular: bool = False  # only the first tensor's lower triangle may be read
    symmetric: bool = False  # and it stands for a symmetric matrix
    sums: bool = False  # over the examples, into float64
    widens: bool = False  # its products are in float64 whatever its inputs

    def __repr__(self):
        return self.name


def _name(op, *parts):
    return "-".join([op, *(str(part).replace(" ", "") for part in parts)])


def _factors(randn, N, C, segments):
    A, G = sum(T * I for T, I, _ in segments), sum(T * O for T, _, O in segments)
    return randn(N, A), randn(N, C, G)


def _dense_jacobian(a, g, segments):
    blocks, a_at, g_at = [], 0, 0
    for T, I, O in segments:
        block = g[..., g_at : g_at + T * O]
        if I:
            inputs = a[:, a_at : a_at + T * I].unflatten(1, (T, I))
            block = torch.einsum("ncto,nti->ncoi", block.unflatten(2, (T, O)), inputs).flatten(2)
        blocks.append(block)
        a_at, g_at = a_at + T * I, g_at + T * O
    return torch.cat(blocks, 2)


def cross_gram(first, second, segments):
    """`first` is (N, C); `second` is (M, D), or None for the symmetric Gram."""
    sides = [first, second] if second else [first]

    def op(a1, g1, a2=None, g2=None, *, dtype):
        return kernels.cross_gram(a1, g1, a2, g2, [Segment(*s) for s in segments], dtype)

    def oracle(*factors):
        J1, J2 = _dense_jacobian(*factors[:2], segments), _dense_jacobian(*factors[-2:], segments)
        return torch.einsum("ncp,mdp->ncmd", J1, J2)

    return Case(
        _name("cross_gram", first, second or "symmetric", segments),
        lambda randn: [x for side in sides for x in _factors(randn, *side, segments)],
        op,
        oracle,
    )


def self_gram(N, C, segments, diagonal=False):
    def oracle(a, g):
        J = _dense_jacobian(a, g, segments)
        return J.square().sum(2) if diagonal else J @ J.mT

    return Case(
        _name("self_gram", (N, C), segments, "diagonal" if diagonal else "full"),
        lambda randn: _factors(randn, N, C, segments),
        lambda a, g, dtype: kernels.self_gram(
            a, g, [Segment(*s) for s in segments], diagonal, dtype
        ),
        oracle,
    )


def form_block(N, C, channels, O, size, kernel, stride=None, dilation=None, groups=1):
    stride, dilation = stride or (1,) * len(size), dilation or (1,) * len(size)
    weight = (O, channels // groups, *kernel)
    geometry = {"stride": stride, "dilation": dilation, "groups": groups}
    convolve = _CONVOLVE[len(size)]

    def draw(randn):
        output = convolve(torch.zeros(1, channels, *size), torch.zeros(weight), **geometry)
        return randn(N, channels, *size), randn(N, C, *output.shape[1:])

    def oracle(a, g):
        rows = [a.sum() + g.sum() + a.new_zeros(0)]  # keeps an empty result in the graph
        w = a.new_zeros(weight)
        for n in range(N):
            pullback = torch.func.vjp(lambda w, n=n: convolve(a[n], w, **geometry), w)[1]
            rows += [pullback(g[n, c])[0].flatten() for c in range(C)]
        return torch.cat(rows).view(N, C, O, prod(weight[1:]))

    return Case(
        _name("form_block", (N, C, channels, O), size, kernel, stride, dilation, groups),
        draw,
        lambda a, g, dtype: kernels.form_block(a, g, kernel, stride, dilation, groups),
        oracle,
    )


def squared_sum(N, C, channels, O, size, kernel, stride=None, dilation=None, groups=1):
    geometry = kernel, stride or (1,) * len(size), dilation or (1,) * len(size), groups
    block = form_block(N, C, channels, O, size, *geometry)
    return replace(
        block,
        name=block.name.replace("form_block", "squared_sum"),
        op=lambda a, g, dtype: kernels.squared_sum(a, g, *geometry),
        oracle=lambda a, g: block.oracle(a, g).square().sum((0, 1)),
        sums=True,
    )


def weighted_squares(N, C, channels, O, size, kernel, stride=None, dilation=None, groups=1):
    geometry = kernel, stride or (1,) * len(size), dilation or (1,) * len(size), groups
    block = form_block(N, C, channels, O, size, *geometry)
    return Case(
        block.name.replace("form_block", "weighted_squares"),
        lambda randn: [*block.draw(randn), randn(O, channels // groups * prod(kernel)).abs()],
        lambda a, g, weights, dtype: kernels.weighted_squares(a, g, weights, *geometry),
        lambda a, g, weights: (block.oracle(a, g).square() * weights).sum((2, 3)),
    )


def squared_norms(N, C, channels, O, size, kernel, stride=None, dilation=None, groups=1):
    """The case's name ends in the route that the op takes: "pairwise" (the Grams) or "block"."""
    geometry = kernel, stride or (1,) * len(size), dilation or (1,) * len(size), groups
    block = form_block(N, C, channels, O, size, *geometry)
    factors = block.draw(lambda *shape: torch.empty(shape, device="meta"))
    route = "pairwise" if should_use_grams(*factors, Convolution(*geometry)) else "block"
    return replace(
        block,
        name=_name(block.name.replace("form_block", "squared_norms"), route),
        op=lambda a, g, dtype: kernels.squared_norms(a, g, *geometry),
        oracle=lambda a, g: block.oracle(a, g).square().sum((2, 3)),
    )


def factor_moments(N, channels, size, kernel, stride=None, dilation=None, groups=1):
    geometry = stride or (1,) * len(size), dilation or (1,) * len(size), groups
    I = channels // groups * prod(kernel)

    def oracle(a):
        # Each filter picks one entry of the patch.
        picks = torch.eye(I, dtype=a.dtype).repeat(groups, 1).view(groups * I, -1, *kernel)
        patches = _CONVOLVE[len(size)](a, picks, None, geometry[0], 0, *geometry[1:])
        patches = patches.flatten(2).unflatten(1, (groups, I))
        return torch.einsum("ngit,ngjt->gij", patches, patches)

    return Case(
        _name("factor_moments", (N, channels), size, kernel, *geometry),
        lambda randn: [randn(N, channels, *size)],
        lambda a, dtype: kernels.factor_moments(a, kernel, *geometry),
        oracle,
        sums=True,
        widens=True,
    )


def outer_sum(N, C, segments):
    def oracle(a, g):
        J = _dense_jacobian(a, g, segments).flatten(0, 1)
        return J.T @ J

    return Case(
        _name("outer_sum", (N, C), segments),
        lambda randn: _factors(randn, N, C, segments),
        lambda a, g, dtype: kernels.outer_sum(a, g, [Segment(*s) for s in segments]),
        oracle,
        sums=True,
        widens=True,
    )


def _gram(randn, M):
    root = randn(M, M + 2)
    return root @ root.T / (M + 2)


def gp_posterior(N, C, M, diagonal=False):
    def draw(randn):
        chol = torch.linalg.cholesky(_gram(randn, M) + torch.eye(M)).contiguous()
        return chol, randn(N, C, M), randn(N, C) if diagonal else randn(N, C, C)

    def oracle(chol, cross, prior):
        explained = cross @ torch.linalg.inv(chol.tril() @ chol.tril().T) @ cross.mT
        return prior - (explained.diagonal(dim1=1, dim2=2) if diagonal else explained)

    return Case(
        _name("gp_posterior", (N, C, M), "diagonal" if diagonal else "full"),
        draw,
        lambda *tensors, dtype: kernels.gp_posterior(*tensors),
        oracle,
        triangular=True,
    )


def decoupled_kl(M):
    def oracle(inner):
        H = torch.eye(M, dtype=inner.dtype) + (inner + inner.T) / 2
        return (H.logdet() + torch.linalg.inv(H).trace() - M) / 2, torch.linalg.cholesky(H)

    return Case(
        _name("decoupled_kl", M),
        lambda randn: [4 * _gram(randn, M)],
        lambda inner, dtype: kernels.decoupled_kl(inner),
        oracle,
        triangular=True,
        symmetric=True,
    )


# Segments (T, I, O): outer, dense and shared ones together; widths just past a tile; a cache block.
MIXED = [(1, 5, 3), (1, 0, 7), (2, 2, 4)]
WIDE = [(1, 67, 33), (1, 0, 65), (2, 33, 17)]
DEEP = [(1, 515, 3), (1, 3, 263), (1, 0, 521), (2, 19, 5)]

# One of each code path, small enough for finite differences.
TINY = [
    cross_gram((3, 2), (2, 3), [(1, 2, 3), (1, 0, 2), (2, 3, 2)]),
    cross_gram((3, 2), None, [(1, 2, 3), (1, 0, 2), (2, 3, 2)]),
    self_gram(2, 3, [(1, 2, 3), (1, 0, 2), (2, 3, 2)]),
    self_gram(2, 3, [(1, 2, 3), (1, 0, 2), (2, 3, 2)], diagonal=True),
    form_block(2, 2, 4, 2, (5, 4), (2, 2), (2, 1), (1, 2), groups=2),
    squared_sum(2, 2, 4, 2, (5, 4), (2, 2), (2, 1), (1, 2), groups=2),
    weighted_squares(2, 2, 4, 2, (5, 4), (2, 2), (2, 1), (1, 2), groups=2),
    squared_norms(2, 2, 4, 2, (5, 4), (2, 2), (2, 1), (1, 2), groups=2),
    squared_norms(2, 2, 10, 26, (5, 4), (2, 2), (2, 1), (1, 2), groups=2),
    factor_moments(2, 4, (5, 4), (2, 2), (2, 1), (1, 2), groups=2),
    outer_sum(3, 2, [(1, 2, 3), (1, 0, 2)]),
    gp_posterior(3, 2, 5),
    gp_posterior(3, 2, 5, diagonal=True),
    decoupled_kl(5),
]

# Run in every memory layout.
STRIDED = [
    *TINY,
    form_block(2, 3, 5, 7, (11,), (1,)),
    form_block(2, 2, 2, 3, (4, 5, 6), (2, 3, 2), (1, 2, 3), (2, 1, 1)),
    squared_sum(1, 2, 2, 3, (131,), (2,)),
    weighted_squares(2, 3, 5, 7, (11,), (1,)),
    squared_norms(2, 3, 5, 7, (11,), (1,)),
    squared_norms(2, 1, 37, 35, (11,), (1,)),
    factor_moments(2, 3, (4, 5, 6), (2, 3, 2), (1, 2, 3), (2, 1, 1)),
]

# With three entries along an axis, an offset can pass 32 bits while its stride does not.
FAR = [
    cross_gram((3, 1), (3, 2), [(1, 3, 3)]),
    self_gram(3, 2, [(1, 3, 3)]),
    form_block(3, 1, 2, 2, (4,), (2,)),
    squared_sum(3, 1, 2, 2, (4,), (2,)),
    weighted_squares(3, 1, 2, 3, (4,), (2,)),
    squared_norms(3, 1, 2, 2, (4,), (2,)),
    squared_norms(3, 1, 11, 23, (4,), (2,)),
    factor_moments(3, 2, (4,), (2,)),
    outer_sum(3, 1, [(1, 3, 3)]),
    gp_posterior(3, 3, 3),
]

# Ones, primes, nothing at all, and sizes just past a vector or a tile.
AWKWARD = [
    cross_gram((1, 1), (1, 1), [(1, 1, 1)]),
    cross_gram((1, 1), None, [(1, 0, 1)]),
    cross_gram((5, 3), (7, 2), [(1, 0, 19)]),
    cross_gram((7, 10), (5, 1), WIDE),
    cross_gram((67, 1), (13, 5), MIXED),
    cross_gram((2, 67), (3, 1), [(1, 3, 2)]),
    cross_gram((3, 2), (2, 2), [(3, 3, 2)]),
    cross_gram((13, 10), None, MIXED[:2]),
    cross_gram((67, 1), None, MIXED[1:]),
    cross_gram((0, 3), (4, 2), MIXED),
    cross_gram((4, 2), (0, 3), MIXED),
    cross_gram((4, 0), (2, 3), MIXED),
    cross_gram((0, 3), None, MIXED),
    *(
        self_gram(N, C, segments, diagonal)
        for diagonal in (False, True)
        for N, C, segments in [
            (1, 1, [(1, 1, 1)]),
            (5, 3, [(1, 0, 19)]),
            (2, 10, WIDE),
            (17, 1, MIXED[:2]),
            (1, 67, MIXED),
            (2, 2, [(17, 3, 2)]),
            (0, 3, MIXED),
            (2, 0, MIXED),
        ]
    ),
    form_block(1, 1, 1, 1, (1,), (1,)),
    form_block(1, 2, 67, 35, (37,), (1,)),
    form_block(2, 10, 1, 7, (9, 11), (5, 5)),
    form_block(2, 1, 9, 3, (11, 11), (3, 3)),
    form_block(1, 3, 6, 9, (17,), (3,), (4,), (2,), groups=3),
    form_block(1, 2, 3, 3, (6, 7), (3, 2), (1, 3), groups=3),
    form_block(2, 2, 2, 3, (3, 3), (3, 3)),
    form_block(1, 2, 2, 4, (5, 4, 7), (2, 1, 3), (2, 3, 1), (2, 1, 2), groups=2),
    form_block(0, 3, 2, 3, (5, 5), (2, 2)),
    form_block(2, 0, 2, 3, (5, 5), (2, 2)),
    form_block(1, 3, 1, 3, (13, 17), (2, 2)),
    squared_sum(1, 1, 1, 1, (1,), (1,)),
    squared_sum(1, 2, 67, 35, (37,), (1,)),
    squared_sum(2, 3, 3, 3, (13, 14), (3, 3), groups=3),
    squared_sum(1, 2, 2, 4, (5, 4, 7), (2, 1, 3), (2, 3, 1), (2, 1, 2), groups=2),
    squared_sum(0, 3, 2, 3, (5, 5), (2, 2)),
    squared_sum(2, 0, 2, 3, (5, 5), (2, 2)),
    *(
        make_case(*arguments)
        for make_case in (weighted_squares, squared_norms)
        for arguments in [
            (1, 1, 1, 1, (1,), (1,)),
            (2, 1, 19, 23, (1,), (1,)),
            (1, 2, 67, 35, (37,), (1,)),
            (2, 1, 35, 19, (67,), (1,)),
            (2, 10, 1, 7, (9, 11), (5, 5)),
            (2, 3, 3, 3, (13, 14), (3, 3), None, None, 3),
            (1, 3, 18, 38, (9, 8), (3, 3), (2, 1), None, 2),
            (1, 2, 2, 4, (5, 4, 7), (2, 1, 3), (2, 3, 1), (2, 1, 2), 2),
            (0, 3, 2, 3, (5, 5), (2, 2)),
            (0, 3, 37, 35, (5,), (1,)),
            (2, 0, 2, 3, (5, 5), (2, 2)),
        ]
    ),
    squared_norms(1, 2, 131, 101, (133,), (1,)),
    factor_moments(1, 1, (1,), (1,)),
    factor_moments(1, 67, (37,), (1,)),
    factor_moments(3, 1, (13, 15), (5, 5)),
    factor_moments(2, 6, (17,), (3,), (4,), (2,), groups=3),
    factor_moments(0, 2, (5, 5), (2, 2)),
    outer_sum(1, 1, [(1, 1, 1)]),
    outer_sum(5, 3, [(1, 0, 67)]),
    outer_sum(17, 1, [(1, 13, 12), (1, 0, 5)]),
    outer_sum(3, 2, [(1, 0, 2), (1, 3, 1), (1, 1, 7), (1, 0, 3)]),
    outer_sum(0, 3, MIXED[:2]),
    outer_sum(2, 0, MIXED[:2]),
    *(
        gp_posterior(N, C, M, diagonal)
        for diagonal in (False, True)
        for N, C, M in [
            (1, 1, 1),
            (7, 10, 67),
            (67, 1, 33),
            (2, 67, 17),
            (2, 3, 131),
            (0, 3, 5),
            (2, 0, 5),
            (3, 2, 0),
        ]
    ),
    *map(decoupled_kl, (0, 1, 2, 17, 64, 67)),
]

# The C++ form's own routes: minimal filtering, lags, depthwise vectors, dots and substitution.
ROUTED = [
    form_block(2, 3, 17, 7, (14, 13), (3, 3)),
    form_block(1, 2, 9, 5, (11, 14), (5, 5)),
    form_block(2, 2, 19, 38, (7, 8), (3, 2), (2, 1), (1, 2), groups=19),
    squared_sum(2, 3, 17, 7, (14, 13), (3, 3)),
    squared_sum(2, 1, 9, 16, (11, 14), (5, 5)),
    squared_sum(2, 2, 19, 38, (9,), (4,), groups=19),
    *(
        make_case(*arguments)
        for make_case in (weighted_squares, squared_norms)
        for arguments in [
            (2, 3, 17, 7, (14, 13), (3, 3)),
            (2, 1, 9, 16, (11, 14), (5, 5)),
            (2, 2, 19, 38, (9,), (4,), None, None, 19),
            (3, 2, 2, 3, (3, 3), (3, 3)),
        ]
    ),
    factor_moments(3, 11, (13, 12), (3, 3)),
    factor_moments(19, 14, (5, 17), (4, 5), groups=2),
    factor_moments(2, 19, (7, 8), (2, 2), (2, 1), groups=19),
    cross_gram((1, 5), (4, 9), [(1, 0, 521), (1, 3, 2)]),
    gp_posterior(1, 3, 43),
]

# Past cache blocks and the thresholds for threading; too slow for Triton's interpreter.
LARGE = [
    cross_gram((53, 10), (301, 1), DEEP),
    cross_gram((523, 1), (29, 10), DEEP),
    cross_gram((59, 10), None, DEEP),
    cross_gram((401, 1), None, DEEP),
    cross_gram((23, 3), (19, 5), [(13, 37, 21)]),
    cross_gram((7, 3), None, [(1, 0, 5), (37, 9, 7)]),
    cross_gram((3, 5), None, [(1, 0, 20_011), (1, 3, 2)]),
    self_gram(211, 10, DEEP),
    self_gram(211, 10, DEEP, diagonal=True),
    self_gram(5, 131, [(37, 19, 23), (1, 7, 263)]),
    form_block(7, 10, 6, 17, (23, 22), (5, 5)),
    form_block(1, 3, 66, 134, (31, 29), (3, 3), (2, 1), (1, 2), groups=2),
    form_block(3, 2, 263, 101, (523,), (1,)),
    form_block(3, 21, 1, 5, (37, 38), (3, 3)),
    form_block(1, 1, 131, 9, (42, 35), (3, 3)),
    squared_sum(3, 1, 67, 131, (10, 10), (3, 3)),
    squared_sum(19, 15, 8, 2, (18, 18), (3, 3)),
    squared_sum(67, 2, 3, 7, (9, 8), (3, 3)),
    squared_sum(2, 3, 46, 202, (21, 20), (3, 3), groups=2),
    squared_sum(2, 2, 463, 293, (5,), (1,)),
    *(
        make_case(*arguments)
        for make_case in (weighted_squares, squared_norms)
        for arguments in [
            (3, 1, 67, 131, (10, 10), (3, 3)),
            (1, 1, 67, 131, (22, 21), (3, 3)),
            (19, 15, 8, 2, (18, 18), (3, 3)),
            (2, 3, 46, 202, (21, 20), (3, 3), None, None, 2),
            (1, 2, 463, 293, (301,), (1,)),
            (1, 1, 263, 101, (523,), (1,)),
            (1, 1, 463, 461, (401,), (1,)),
            (2, 2, 19, 773, (67,), (1,)),
            (1, 1, 131, 9, (42, 35), (3, 3)),
            (131, 3, 67, 263, (1,), (1,)),
        ]
    ),
    factor_moments(37, 6, (23, 22), (1, 1)),
    factor_moments(5, 18, (13, 12), (3, 3), groups=2),
    factor_moments(2, 43, (18, 19), (3, 3)),
    factor_moments(1, 401, (331,), (1,)),
    outer_sum(331, 1, [(1, 23, 22), (1, 0, 22), (1, 3, 5)]),
    outer_sum(163, 3, [(1, 0, 397), (1, 2, 61), (1, 61, 2)]),
    outer_sum(11, 1, [(1, 263, 1), (1, 251, 2)]),
    gp_posterior(101, 10, 523),
    gp_posterior(1031, 1, 263, diagonal=True),
    gp_posterior(3, 131, 301),
    gp_posterior(1, 1, 769),
    decoupled_kl(257),
    decoupled_kl(523),
]
