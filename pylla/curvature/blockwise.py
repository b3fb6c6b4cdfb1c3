"""Curvatures that are diagonal in some basis of each parameter."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice, starmap
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._utils.inputs import check_finite
from ..distributed.communicator import ALONE, Ranks
from ..linearize import Jacobian, Linearizer
from ..linearize.factors.indexed import Indexed
from ..linearize.factors.packed import row_gram
from ..linearize.factors.terms import (
    MAX_CONCATENATED_WIDTH,
    SCRATCH,
    Bias,
    Dense,
    Outer,
    Patches,
    Term,
)
from ..linearize.head import Head
from .base import ByScale, Curvature, Extent, Passes, Scale, inner

# Rows of fewer elements are joined into one product, since a call costs more than they do.
_JOINED = 1 << 15


def _multiply_factor(factor: Tensor, matrix: Tensor) -> Tensor:
    """factor @ matrix, for a factor [N, C, ..., D] that may be stored output by output.

    `matmul` copies an operand whose leading axes are not in memory order.
    """
    if factor.ndim > 2 and factor.stride(0) < factor.stride(1):
        return (factor.transpose(0, 1) @ matrix).transpose(0, 1)
    return factor @ matrix


class Basis(NamedTuple):
    """The columns of left ⊗ right, for a parameter that is [groups, O, I]. None is the identity.

    Attributes:
        left: [groups, O, O]. With no `right`, I is 1.
        right: [groups, I, I].
    """

    left: Tensor | None = None
    right: Tensor | None = None

    def to(self, dtype: torch.dtype) -> "Basis":
        return Basis(*(None if factor is None else factor.to(dtype) for factor in self))

    def inverse(self) -> "Basis":
        return Basis(*(None if factor is None else factor.mT for factor in self))

    def coordinates(self, v: Tensor) -> Tensor:
        """Of vectors [..., p]."""
        if self.left is None:
            return v
        if len(self.left) == 1 and self.right is None and v.shape[-1] == self.left.shape[1]:
            return _multiply_factor(v, self.left[0])
        grouped = v.reshape(-1, *self.left.shape[:2], v.shape[-1] // self.left.shape[:2].numel())
        if len(self.left) == 1 and self.right is not None:  # two products and no copy
            left = self.left.mT.expand(len(grouped), -1, -1)
            return torch.bmm(left, grouped[:, 0] @ self.right[0]).view(v.shape)
        if self.right is not None:
            grouped = torch.einsum("ngoi,gij->ngoj", grouped, self.right)
        return torch.einsum("ngoj,gop->ngpj", grouped, self.left).reshape(v.shape)

    def get_factor_rotations(self, term: Outer | Patches) -> tuple[Tensor, Tensor] | None:
        """The matrices for the term's g and a, if rotating those is cheaper than its block."""
        if self.left is None or self.right is None or term.groups > 1:
            return None
        (T, I, O), C = term.sizes, term.g.shape[1]
        left, right = (self.right, self.left) if term.transposed else (self.left, self.right)
        is_cheaper = T * (I * I + C * O * O) <= C * I * O * (I + O)
        return (left[0], right[0]) if is_cheaper and left.shape[:2] == (1, O) else None

    def rotate(self, term: Term) -> Term:
        """The same term in this basis: its factors rotated, or its block, whichever is cheaper."""
        if self.left is None:
            return term
        if isinstance(term, Head) and (term.a is None) == (self.right is None):
            return term.rotated(self.left[0], None if self.right is None else self.right[0])
        if isinstance(term, Outer | Patches) and (factors := self.get_factor_rotations(term)):
            outer, (left, right) = term.outer(), factors
            return replace(outer, g=_multiply_factor(outer.g, left), a=outer.a @ right)
        return Dense(self.coordinates(term.dense()))


def _form_shared_block(term: Term) -> Term:
    """A term over several positions as a dense one. Flat and indexed terms stay factored."""
    return Dense(term.dense()) if term.is_formed else term


def weighted_squares(term: Term, weights: Tensor) -> Tensor:
    """The diagonals [N, C, G] of J diag(w) Jᵀ for the rows w of `weights` [G, p].

    An `Outer` term must be flat.
    """
    if isinstance(term, Head | Indexed):
        return term.weighted_squares(weights)
    if not isinstance(term, Outer):
        return term.dense().square() @ weights.T
    a, g = term.a[:, 0], term.g[:, :, 0]
    by_output = a.square() @ term.matrices(weights).reshape(-1, a.shape[1]).T
    return g.square() @ by_output.unflatten(1, (len(weights), -1)).mT


def _sum_variances(pairs: Iterable[tuple[Term, Tensor]], like: Jacobian) -> Tensor:
    """Σ diag(J diag(weights) Jᵀ) [N, C] in float64. No shared weight's block is stored."""
    variances, narrow_blocks, narrow_weights = [], [], []
    for term, weights in pairs:
        if isinstance(term, Head | Indexed):
            variances.append(term.weighted_squares(weights[None])[..., 0])
        elif isinstance(term, Bias | Dense) and len(weights) <= MAX_CONCATENATED_WIDTH:
            narrow_blocks.append(term.dense())
            narrow_weights.append(weights)
        else:
            variances.append(term.compute_variances(weights))
    if narrow_blocks:
        variances.append(torch.cat(narrow_blocks, 2).square_() @ torch.cat(narrow_weights))
    if not variances:
        return like.outputs.new_zeros(like.shape[:2], dtype=torch.float64)
    return torch.stack(variances).sum(0).double()


def _weighted_rows(term: Term, weights: Tensor) -> Tensor:
    """Rows [N, C, D] whose products within an example are J diag(weights) Jᵀ."""
    if isinstance(term, Indexed):
        return term.rows(weights)
    if not isinstance(term, Outer):
        return term.dense() * weights.sqrt()
    # The root has no derivative at zero, where every input is dead.
    sums = (term.a.square() @ term.matrices(weights).T).clamp(min=torch.finfo(term.g.dtype).tiny)
    return term.g[:, :, 0] * sums.sqrt()


def _joint(term: Term, weights: Tensor) -> Tensor:
    if isinstance(term, Indexed):
        return term.gram(term, torch.float64, weights)
    if isinstance(term, Outer):
        factors = term.a[:, 0], term.g[:, :, 0], term.matrices(weights)
        return _joint_outer(*map(Tensor.double, factors))
    return inner(_weighted_rows(term, weights).double(), "joint")


def weighted_gram(pairs: Iterable[tuple[Term, Tensor]], extent: Extent, like: Jacobian) -> Tensor:
    """Σ J diag(weights) Jᵀ in float64."""
    N, C, _ = like.shape
    zeros = like.outputs.new_zeros
    if extent == "variance":
        return _sum_variances(pairs, like)
    if extent == "marginal" and C == 1:
        return _sum_variances(pairs, like)[..., None]
    pairs = ((_form_shared_block(term), weights) for term, weights in pairs)
    if extent == "joint":
        return sum(starmap(_joint, pairs), zeros(N, C, N, C, dtype=torch.float64))
    total, small = zeros(N, C, C, dtype=torch.float64), [zeros(N, C, 1)]
    for rows in starmap(_weighted_rows, pairs):
        if rows.numel() < _JOINED:
            small.append(rows)
        else:
            total = total + row_gram(rows, False, torch.float64)
    return total + row_gram(torch.cat(small, 2), False, torch.float64)


def _joint_outer(a: Tensor, g: Tensor, weights: Tensor) -> Tensor:
    """Σ_o g[n, c, o] g[m, d, o] Σ_i a[n, i] weights[o, i] a[m, i], a few o at a time."""
    N, C, _ = g.shape
    step, total = max(1, SCRATCH // (N * max(N * C, a.shape[1]))), g.new_zeros(N, C, N * C)
    for part, scales in zip(g.split(step, 2), weights.split(step), strict=True):
        inputs = (a[:, None] * scales) @ a.T  # [N, o, M]
        total = total.baddbmm(part, (inputs[..., None] * part.permute(2, 0, 1)).flatten(2))
    return total.view(N, C, N, C)


def squared_sums(
    passes: Passes,
    network: Linearizer,
    bases: Mapping[str, Basis],
    earlier: "Blockwise | None",
    ranks: Ranks,
) -> dict[str, Tensor]:
    """The curvature's diagonal in each parameter's basis."""
    zero = torch.zeros((), dtype=torch.float64, device=network.device)
    earlier = earlier if ranks.index == 0 else None
    sums = {
        name: zero.repeat(size) if earlier is None else earlier.values[name].clone()
        for name, size in network.sizes.items()
    }
    narrow = {name: basis.to(network.dtype) for name, basis in bases.items()}
    rotates = any(basis.left is not None for basis in bases.values())
    for jacobian in passes(formed=rotates, heads=True):
        for name, total in sums.items():
            if jacobian.blocks[name]:
                total += narrow[name].rotate(jacobian.term(name)).squared_sum()
    ranks.add(*sums.values())
    return sums


class Blockwise(Curvature):
    """For each parameter, a basis and the curvature's eigenvalues [p] in it."""

    takes_heads = True

    def __init__(self, bases: Mapping[str, Basis], values: Mapping[str, Tensor]) -> None:
        self.bases, self.values = bases, values
        check_finite(torch.stack([part.sum() for part in values.values()]), "the model's gradients")
        self._variances, self._narrow = ByScale[list[Tensor]](), dict[torch.dtype, list[Basis]]()

    def precisions(self, scale: Scale) -> list[Tensor]:
        """The posterior precision's eigenvalues, for each parameter."""
        pairs = zip(self.values.values(), scale.blocks(), strict=True)
        return [torch.addcmul(prior, values, scale.gain) for values, prior in pairs]

    def stays_factored(self, name: str, terms: Sequence[Term]) -> bool:
        basis = self.bases[name]
        match terms:
            case [Outer() | Patches()] if basis.left is None:
                return True
            case [Outer() as term]:  # rotating a convolution's patches copies a block's worth
                return basis.get_factor_rotations(term) is not None
        return False

    def _rotated(self, jacobian: Jacobian) -> Iterator[tuple[int, Term]]:
        dtype = jacobian.outputs.dtype
        if dtype not in self._narrow:
            with torch.inference_mode(False):
                self._narrow[dtype] = [basis.to(dtype) for basis in self.bases.values()]
        for index, (name, basis) in enumerate(zip(self.bases, self._narrow[dtype], strict=True)):
            if jacobian.blocks[name]:
                yield index, basis.rotate(jacobian.term(name))

    def _invert_precisions(self, scale: Scale, dtype: torch.dtype) -> list[Tensor]:
        return [part.to(dtype).reciprocal_() for part in self.precisions(scale)]

    def _inverses(self, scale: Scale, dtype: torch.dtype) -> list[Tensor]:
        return self._variances.get(scale, lambda scale: self._invert_precisions(scale, dtype))

    @staticmethod
    def _contract(
        terms: Iterable[tuple[int, Term]], weights: list[Tensor], extent: Extent, like: Jacobian
    ) -> Tensor:
        return weighted_gram(((term, weights[at]) for at, term in terms), extent, like)

    def covariance(self, jacobian: Jacobian, scale: Scale, extent: Extent) -> Tensor:
        weights = self._inverses(scale, jacobian.outputs.dtype)
        return self._contract(self._rotated(jacobian), weights, extent, jacobian)

    def covariances(
        self, jacobian: Jacobian, scales: Iterable[Scale], extent: Extent
    ) -> Iterator[Tensor]:
        # Each block is formed once and reused for every scale.
        terms = [(index, _form_shared_block(term)) for index, term in self._rotated(jacobian)]
        dtype = jacobian.outputs.dtype
        weights = (self._invert_precisions(scale.detach(), dtype) for scale in scales)
        if extent != "variance":
            yield from (self._contract(terms, parts, extent, jacobian) for parts in weights)
            return
        N, _, P = jacobian.shape
        widest = max((term.g.shape[-1] for _, term in terms if term.is_flat), default=1)
        while group := list(islice(weights, max(1, SCRATCH // max(P, N * widest)))):
            stacks = [torch.stack(parts) for parts in zip(*group, strict=True)]
            total = jacobian.outputs.new_zeros(*jacobian.shape[:2], len(group), dtype=torch.float64)
            yield from sum((weighted_squares(t, stacks[at]) for at, t in terms), total).unbind(2)

    def log_det_ratio(self, scale: Scale) -> Tensor:
        pairs = zip(self.precisions(scale), scale.blocks(), strict=True)
        return torch.stack([(precision / prior).log().sum() for precision, prior in pairs]).sum()

    def _split(self, v: Tensor, scale: Scale) -> Iterator[tuple[Basis, Tensor, Tensor]]:
        parts = v.split(list(scale.sizes.values()), -1)
        return zip(self.bases.values(), parts, self.precisions(scale), strict=True)

    def colour(self, noise: Tensor, scale: Scale) -> Tensor:
        blocks = self._split(noise, scale)
        return torch.cat([b.inverse().coordinates(z * p.rsqrt()) for b, z, p in blocks], 1)

    def quadratic(self, v: Tensor, scale: Scale) -> Tensor:
        blocks = self._split(v, scale)
        return torch.stack([b.coordinates(part).square() @ p for b, part, p in blocks]).sum()


class Diagonal(Blockwise):
    merges = True

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__(dict.fromkeys(values, Basis()), values)

    @classmethod
    def fit(
        cls,
        passes: Passes,
        network: Linearizer,
        earlier: Self | None,
        ranks: Ranks = ALONE,
        **_: Any,
    ) -> Self:
        bases = dict.fromkeys(network.sizes, Basis())
        return cls(squared_sums(passes, network, bases, earlier, ranks))

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self:
        return cls({k: reduce(torch.add, (p.values[k] for p in parts)) for k in parts[0].values})
