"""What one use of a parameter adds to its block of the Jacobian, and how to contract it.

With p the parameter's size, every term gives:

    dense()                  J              [N, C, p]
    columns(k)               J[:, :, k]     [N, C, k], at a cost that follows k
    push(V)                  J Vᵀ           [N, C, K] for V [K, p]
    pull(U)                  Σ_{n,c} U J    [K, p] for U [N, C, K]
    squared_sum()            Σ_{n,c} J²     [p]
    compute_variances(w)     Σ_p w J²       [N, C] for w [p]
    compute_squared_norms()  Σ_p J²         [N, C], in float32 or wider
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import reduce
from math import prod
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels._op import get_accumulation_dtype
from ...kernels.factor_moments import factor_moments
from ...kernels.form_block import form_block
from ...kernels.form_block.reference import patches
from ...kernels.squared_norms import squared_norms
from ...kernels.squared_sum import squared_sum
from ...kernels.weighted_squares import weighted_squares

# The most elements that a product's intermediate result may have.
SCRATCH = 1 << 22
# Blocks of at most this many columns are concatenated and reduced together, in one launch.
MAX_CONCATENATED_WIDTH = 1 << 12


@dataclass(frozen=True, slots=True)
class Term:
    """By default, an operation forms the block and uses it."""

    g: Tensor

    def dense(self) -> Tensor:
        raise NotImplementedError

    def columns(self, index: Tensor) -> Tensor:
        return self.dense()[:, :, index]

    def push(self, directions: Tensor) -> Tensor:
        return self.dense() @ directions.T

    def pull(self, weights: Tensor) -> Tensor:
        return weights.flatten(0, 1).T @ self.dense().flatten(0, 1)

    def squared_sum(self) -> Tensor:
        return self.dense().square().sum((0, 1))

    def compute_variances(self, weights: Tensor) -> Tensor:
        return (block := self.dense()).mul(block) @ weights

    def compute_squared_norms(self) -> Tensor:
        block = self.dense().to(get_accumulation_dtype(self.g))
        return torch.linalg.vecdot(block, block)

    def factors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(value) for name, value in self.factors().items()})

    @property
    def is_flat(self) -> bool:
        """Whether it is one outer product, which no operation needs to form."""
        return False

    @property
    def is_formed(self) -> bool:
        """Whether weighted products form its block."""
        return not self.is_flat


@dataclass(frozen=True, slots=True)
class Dense(Term):
    """J[n, c] = g[n, c], for g [N, C, ...]: norm parameters, and uses that no rule knows."""

    def dense(self) -> Tensor:
        return self.g.flatten(2) if self.g.ndim > 2 else self.g[..., None]


@dataclass(frozen=True, slots=True)
class Bias(Term):
    """A layer's bias: J[n, c] = Σ_t g[n, c, t], for the g of its weight's term."""

    channels_first: bool = False

    def by_channel(self) -> Tensor:  # [N, C, O, *positions]
        return self.g if self.channels_first else self.g.mT

    def dense(self, sum_dtype: torch.dtype | None = None) -> Tensor:
        g = self.by_channel()
        if g.shape[3:].numel() == 1:
            return g.flatten(2)
        return g.sum(tuple(range(3, g.ndim)), dtype=sum_dtype)

    def output_moments(self, groups: int = 1) -> Tensor:
        """Σ_{n,c,t} ggᵀ within each group of outputs, [groups, O / groups, O / groups]."""
        g = self.by_channel()
        g = g.transpose(0, 1) if g.stride(0) < g.stride(1) else g
        if g.shape[3:].numel() == 1:
            return factor_moments(g.flatten(2).flatten(0, 1).T[None], groups=groups)
        return factor_moments(g.flatten(0, 1).flatten(2), groups=groups)


@dataclass(frozen=True, slots=True)
class Outer(Term):
    """J[n, c] = Σ_t g[n, c, t] ⊗ a[n, t], for g [N, C, T, O] and a [N, T, I]: a linear layer.

    If `transposed`, the weight is stored as [I, O].
    """

    a: Tensor
    groups: int = 1
    transposed: bool = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.a.shape[1], self.a.shape[2], self.g.shape[3]

    @property
    def is_flat(self) -> bool:
        return self.a.shape[1] == 1

    def outer(self) -> "Outer":
        return self

    def bias(self) -> Bias:
        return Bias(self.g)

    def matrices(self, vectors: Tensor) -> Tensor:
        """Vectors [..., p] in the weight's order, as views [..., O, I]."""
        _, I, O = self.sizes
        return (
            vectors.unflatten(-1, (I, O)).mT if self.transposed else vectors.unflatten(-1, (O, I))
        )

    def _vectors(self, matrices: Tensor) -> Tensor:
        return (matrices.mT if self.transposed else matrices).flatten(-2)

    def dense(self) -> Tensor:
        return self._vectors(form_block(self.a.mT, self.g.mT))

    def columns(self, index: Tensor) -> Tensor:
        T, I, O = self.sizes
        if T * len(index) > I * O:
            return Term.columns(self, index)
        o, i = (index % O, index // O) if self.transposed else (index // I, index % I)
        return (self.g[..., o] * self.a[:, None, :, i]).sum(2)

    def _pieces(self, directions: int) -> list[slice] | None:
        """Runs of examples for a product that keeps the factors, if that beats forming J."""
        (T, _, O), (N, C) = self.sizes, self.g.shape[:2]
        if T * directions > C * (T + directions):
            return None
        # Enough rows to repay reading the directions, and beyond that few enough for the cache.
        size = T * O * directions
        step = max(1, min(SCRATCH // size, max(256, SCRATCH // (16 * size))))
        return [slice(start, start + step) for start in range(0, N, step)]

    def push(self, directions: Tensor) -> Tensor:
        K, (_, I, O) = len(directions), self.sizes
        if (pieces := self._pieces(K)) is None:
            return Term.push(self, directions)
        rows = self.matrices(directions).reshape(K * O, I).T
        moved = ((self.a[piece] @ rows).unflatten(2, (K, O)) for piece in pieces)
        pairs = zip(pieces, moved, strict=True)
        return torch.cat([torch.einsum("ncto,ntko->nck", self.g[at], part) for at, part in pairs])

    def pull(self, weights: Tensor) -> Tensor:
        K, O = weights.shape[2], self.sizes[2]
        if (pieces := self._pieces(K)) is None:
            return Term.pull(self, weights)
        mixed = (torch.einsum("nck,ncto->ntko", weights[at], self.g[at]) for at in pieces)
        pairs = zip(pieces, mixed, strict=True)
        parts = (g.reshape(-1, K * O).T @ self.a[at].flatten(0, 1) for at, g in pairs)
        return self._vectors(reduce(torch.add, parts).view(K, O, -1))

    def squared_sum(self) -> Tensor:
        if not self.is_flat:
            return self._vectors(squared_sum(self.a.mT, self.g.mT))
        return self._vectors(self.g[:, :, 0].square().sum(1).T @ self.a[:, 0].square())

    def compute_variances(self, weights: Tensor) -> Tensor:
        if not self.is_flat:
            return weighted_squares(self.a.mT, self.g.mT, self.matrices(weights))
        by_output = F.linear(self.a * self.a, self.matrices(weights))
        return ((self.g * self.g).squeeze(2) * by_output).sum(2)

    def compute_squared_norms(self) -> Tensor:
        if not self.is_flat:
            return squared_norms(self.a.mT, self.g.mT)
        dtype = get_accumulation_dtype(self.g)
        input_norms = torch.linalg.vector_norm(self.a, dim=2, dtype=dtype)
        return (input_norms * torch.linalg.vector_norm(self.g, dim=(2, 3), dtype=dtype)).square_()

    def input_moments(self) -> Tensor:
        """Σ_{n,t} aaᵀ [1, I, I]."""
        return factor_moments(self.a.flatten(0, 1).T[None])


def _select_channels(factor: Tensor, axis: int, channels: Tensor) -> tuple[Tensor, Tensor]:
    """Gather `channels` if that shrinks the factor, and return it with their indices in it.

    Duplicates are kept, since `unique` synchronises with the host.
    """
    if len(channels) >= factor.shape[axis]:
        return factor, channels
    return factor.index_select(axis, channels), torch.arange(len(channels), device=channels.device)


@dataclass(frozen=True, slots=True)
class Patches(Term):
    """A convolution, from g [N, C, O, *positions] and its padded input a [N, channels, *size]."""

    a: Tensor
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: ClassVar[bool] = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        inputs = self.a.shape[1] // self.groups * prod(self.kernel_size)
        return prod(self.g.shape[3:]), inputs, self.g.shape[2]

    @property
    def _geometry(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]:
        return self.kernel_size, self.stride, self.dilation, self.groups

    def outer(self) -> Outer:
        """The same term with its patches copied out. Needs one group."""
        return Outer(self.g.flatten(3).mT, patches(self.a, *self._geometry[:3]).mT)

    def bias(self) -> Bias:
        return Bias(self.g, channels_first=True)

    def dense(self) -> Tensor:
        return form_block(self.a, self.g, *self._geometry).flatten(2)

    def columns(self, index: Tensor) -> Tensor:
        if self.groups > 1:
            return Term.columns(self, index)
        I, tap_count = self.sizes[1], prod(self.kernel_size)
        g, o = _select_channels(self.g, 2, index // I)
        a, i = _select_channels(self.a, 1, index % I // tap_count)
        block = replace(self, g=g, a=a).dense()
        return block[:, :, (o * a.shape[1] + i) * tap_count + index % tap_count]

    def squared_sum(self) -> Tensor:
        return squared_sum(self.a, self.g, *self._geometry).flatten()

    def compute_variances(self, weights: Tensor) -> Tensor:
        matrix = weights.unflatten(0, (self.g.shape[2], -1))
        return weighted_squares(self.a, self.g, matrix, *self._geometry)

    def compute_squared_norms(self) -> Tensor:
        return squared_norms(self.a, self.g, *self._geometry)

    def input_moments(self) -> Tensor:
        """Σ_{n,t} of each patch's outer product, [groups, I, I]."""
        return factor_moments(self.a, *self._geometry)
