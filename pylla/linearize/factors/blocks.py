"""Reductions of one parameter's block that keep the cross terms between the parameter's uses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from ..model.upcasts import upcast
from .indexed import Indexed
from .terms import SCRATCH, Dense, Outer, Term


def concatenate_terms(terms: Sequence[Term]) -> Term | None:
    """The sum of `terms` as one term over all of their positions, or None if their kinds differ."""
    if len(terms) == 1:
        return terms[0]
    outers = [term for term in terms if isinstance(term, Outer)]
    if len(outers) == len(terms) and len({term.transposed for term in outers}) == 1:
        g, a = torch.cat([t.g for t in outers], 2), torch.cat([t.a for t in outers], 1)
        return replace(outers[0], g=g, a=a)
    if terms and len(lookups := [t for t in terms if isinstance(t, Indexed)]) == len(terms):
        return Indexed.joined(lookups)
    return None


def _compute_term_squared_norms(term: Term) -> Tensor:
    if isinstance(term, Indexed):
        term = Dense(term.map(upcast).rows())
    return term.compute_squared_norms()


def _compute_cross_term(lookup: Indexed, linear: Outer) -> Tensor:
    """⟨J₁[n, c], J₂[n, c]⟩ for a table [O, I] that is also a linear layer's weight.

    It is Σ_{t,u} linear.g[n, c, u, ids[n, t]] (linear.a[n, u]·lookup.g[n, c, t]).
    """
    selected = linear.g.gather(3, lookup.ids[:, None, None].expand(*linear.g.shape[:3], -1))
    products = upcast(linear.a)[:, None] @ upcast(lookup.g).mT
    return (selected * products).sum((2, 3))


def compute_block_squared_norms(terms: Sequence[Term], size: int) -> Tensor:
    """‖Σ terms‖² [N, C] in float32 or wider, for a parameter of `size` elements."""
    if term := concatenate_terms(terms):
        return _compute_term_squared_norms(term)
    lookup = concatenate_terms([term for term in terms if isinstance(term, Indexed)])
    linear = concatenate_terms([term for term in terms if not isinstance(term, Indexed)])
    if (
        isinstance(lookup, Indexed)
        and isinstance(linear, Outer)
        and not linear.transposed
        and linear.sizes[2] == lookup.entries
    ):
        total = _compute_term_squared_norms(lookup) + linear.compute_squared_norms()
        return total.add(_compute_cross_term(lookup, linear), alpha=2).clamp(min=0)

    def reduce_rows(rows: slice) -> Tensor:
        parts = (term.map(lambda factor: upcast(factor[rows])).dense() for term in terms)
        return Dense(reduce(torch.add, parts)).compute_squared_norms()

    N, C = terms[0].g.shape[:2]
    step = max(1, SCRATCH // max(1, C * size))
    return torch.cat([reduce_rows(slice(start, start + step)) for start in range(0, N, step)])
