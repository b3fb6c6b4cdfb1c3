"""An embedding table's part of the Jacobian, at a cost that follows the tokens, not the table."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._utils.transfer import is_asynchronous
from .terms import SCRATCH, Term

# The most elements that a Gram gathers at once on an accelerator.
_GATHERED = 1 << 25


def _add_rows(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """[count, D], from values [..., D] and their rows [...]. index_add is not reproducible."""
    return torch.ops.aten.embedding_dense_backward(values, ids, count, -1, False)


@dataclass(frozen=True, slots=True)
class Indexed(Term):
    """J[n, c] = Σ_t e(ids[n, t]) ⊗ g[n, c, t], for g [N, C, T, D] and a table of `entries` rows."""

    ids: Tensor
    entries: int

    @property
    def is_formed(self) -> bool:
        return False

    def dense(self) -> Tensor:
        N, C, _, _ = self.g.shape
        starts = torch.arange(N * C, device=self.g.device).view(N, C, 1) * self.entries
        return _add_rows(self.g, starts + self.ids[:, None], N * C * self.entries).view(N, C, -1)

    def columns(self, index: Tensor) -> Tensor:
        D = self.g.shape[3]
        return (self.g[..., index % D] * (self.ids[:, None, :, None] == index // D)).sum(2)

    def push(self, directions: Tensor) -> Tensor:
        tables = directions.unflatten(1, (self.entries, -1))
        groups = tables.split(max(1, SCRATCH // self.g[:, 0].numel()))
        parts = (torch.einsum("nctd,kntd->nck", self.g, group[:, self.ids]) for group in groups)
        return torch.cat(list(parts), 2)

    def pull(self, weights: Tensor) -> Tensor:
        mixed = (torch.einsum("nc,nctd->ntd", u, self.g) for u in weights.unbind(2))
        return torch.stack([_add_rows(g, self.ids, self.entries).flatten() for g in mixed])

    def merged(self) -> tuple[Tensor, Tensor]:
        """Which positions [N, T] hold a token's first use, and g with all its uses summed there."""
        same = self.ids[:, :, None] == self.ids[:, None]
        first = ~same.tril(-1).any(2)
        return first, (same & first[:, :, None]).to(self.g.dtype)[:, None] @ self.g

    def squared_sum(self) -> Tensor:
        return _add_rows(self.merged()[1].square().sum(1), self.ids, self.entries).flatten()

    def rows(self, weights: Tensor | None = None) -> Tensor:
        """[N, C, T·D], whose products within an example are those of J diag(weights) Jᵀ."""
        g = self.merged()[1]
        if weights is not None:
            g = g * weights.view(self.entries, -1)[self.ids][:, None].sqrt()
        return g.flatten(2)

    def weighted_squares(self, weights: Tensor) -> Tensor:
        """The diagonals [N, C, G] of J diag(w) Jᵀ for the rows w of `weights` [G, p]."""
        return replace(self, g=self.merged()[1].square()).push(weights)

    def gram(self, other: "Indexed", dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
        """J₁ diag(weights) J₂ᵀ [N, C, M, D]."""
        # Autograd would save every gathered block.
        is_saved = torch.is_grad_enabled() and (self.g.requires_grad or other.g.requires_grad)
        gathered_count = self.g[:, 0].numel() * other.g.shape[:2].numel()
        if is_asynchronous(self.g) and not (is_saved and gathered_count > _GATHERED):
            return self._compute_gram_by_gathering(other, dtype, weights)
        return self._compute_gram_by_token(other, dtype, weights)

    def _compute_gram_by_gathering(
        self, other: "Indexed", dtype: torch.dtype, weights: Tensor | None
    ) -> Tensor:
        """Gathers the row of each example of `other` for each token here, or zeros. No shape
        depends on the tokens, so the host reads none of them."""
        g = self.g.to(dtype)
        if weights is not None:
            g = g * weights.view(self.entries, -1)[self.ids][:, None]
        (M, D, S, width), T = other.g.shape, self.ids.shape[1]
        table = F.pad(other.merged()[1].to(dtype), (0, 0, 0, 1)).flatten(0, 2)  # row S is zero
        starts = torch.arange(M * D, device=g.device).view(M, D, 1) * (S + 1)
        tokens, order = other.ids.contiguous().sort(dim=1, stable=True)  # a first use comes first

        def compute_block(rows: slice, columns: slice) -> Tensor:
            sought = self.ids[rows].flatten().repeat(len(tokens[columns]), 1)  # [m, n·T]
            found = torch.searchsorted(tokens[columns], sought).clamp(max=S - 1)
            is_absent = tokens[columns].gather(1, found) != sought
            positions = order[columns].gather(1, found).masked_fill(is_absent, S)
            indices = positions.unflatten(1, (-1, 1, T)).transpose(0, 1) + starts[columns]
            gathered = F.embedding(indices, table).flatten(3).flatten(1, 2)  # [n, m·D, T·width]
            return (g[rows].flatten(2) @ gathered.mT).unflatten(2, (-1, D))

        pair_count = max(1, _GATHERED // (D * T * width))
        row_step, column_step = max(1, pair_count // M), min(M, pair_count)
        row_slices = [slice(start, start + row_step) for start in range(0, len(g), row_step)]
        column_slices = [slice(start, start + column_step) for start in range(0, M, column_step)]
        return torch.cat(
            [torch.cat([compute_block(n, m) for m in column_slices], 2) for n in row_slices]
        )

    def _compute_gram_by_token(
        self, other: "Indexed", dtype: torch.dtype, weights: Tensor | None
    ) -> Tensor:
        """One product for each token that both sides hold: the least work, with shapes that the
        host must read."""
        sides: list[Iterable[tuple[Tensor, Tensor]]] = []
        for term, partner in ((self, other), (other, self)):
            first, g = term.merged()
            n, t = (first & torch.isin(term.ids.contiguous(), partner.ids.contiguous())).nonzero(
                as_tuple=True
            )
            ids, order = term.ids[n, t].sort(stable=True)
            counts = ids.unique_consecutive(return_counts=True)[1].tolist()
            n, g = n[order], g[n[order], :, t[order]].to(dtype)
            if weights is not None and not sides:
                g = g * weights.view(self.entries, -1)[ids][:, None]
            sides.append(zip(n.split(counts), g.split(counts), strict=True))
        (N, C), (M, D) = self.g.shape[:2], other.g.shape[:2]
        total = self.g.new_zeros(N, M, C, D, dtype=dtype)
        for (n, g), (m, h) in zip(*sides, strict=True):
            total[n[:, None], m] += torch.tensordot(g, h, ([2], [2])).transpose(1, 2)
        return total.transpose(1, 2)

    @classmethod
    def joined(cls, terms: list["Indexed"], positions: int | None = None) -> "Indexed":
        """The sum of several uses, padded to so many positions."""
        g, ids = torch.cat([t.g for t in terms], 2), torch.cat([t.ids for t in terms], 1)
        if spare := (positions or ids.shape[1]) - ids.shape[1]:
            g, ids = F.pad(g, (0, 0, 0, spare)), F.pad(ids, (0, spare))
        return cls(g, ids, terms[0].entries)
