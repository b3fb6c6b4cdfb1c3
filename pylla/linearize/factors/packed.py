"""A Jacobian packed into the two tensors that the Gram kernels read, in one call for all layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ..._utils.memory import joined
from ...kernels._segments import Segment, flatten, split
from .indexed import Indexed
from .jacobian import Jacobian
from .terms import Bias, Dense, Outer, Patches, Term


class Slot(NamedTuple):
    """A weight that stays factored. Its layer's bias is one more input, always 1."""

    weight: str
    bias: str | None
    segment: Segment
    transposed: bool


class Table(NamedTuple):
    """An embedding that stays indexed: T rows of D for each output, from a table of `entries`."""

    weight: str
    positions: int
    width: int
    entries: int


class Layout(NamedTuple):
    slots: tuple[Slot, ...]
    formed: tuple[str, ...]  # the parameters that make up the last, dense segment
    segments: tuple[Segment, ...]
    tables: tuple[Table, ...]

    @property
    def width(self) -> int:
        """G."""
        return sum(T * O for T, _, O in self.segments) + sum(T * D for _, T, D, _ in self.tables)


@dataclass(frozen=True, slots=True)
class Packed:
    """The model's outputs, with a [N, A] and g [N, C, G] as `pylla.kernels` lays them out.

    The tables' gradients follow the segments' in g, and their tokens are in `ids` [N, ΣT].
    """

    outputs: Tensor
    a: Tensor
    g: Tensor
    ids: Tensor
    layout: Layout
    sizes: dict[str, int]

    def __len__(self) -> int:
        return self.g.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "Packed":
        parts = self.outputs[rows], self.a[rows], self.g[rows], self.ids[rows]
        return Packed(*parts, self.layout, self.sizes)

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.g.nbytes

    def to(self, dtype: torch.dtype, copy: bool = False) -> "Packed":
        a, g = self.a.to(dtype, copy=copy), self.g.to(dtype, copy=copy)
        return Packed(self.outputs, a, g, self.ids, self.layout, self.sizes)

    def _parts(self) -> tuple[Tensor, list[Indexed]]:
        """The segments' part of g, and the tables' terms."""
        if not (tables := self.layout.tables):
            return self.g, []
        widths = [T * D for _, T, D, _ in tables]
        g, *rest = self.g.split([self.g.shape[2] - sum(widths), *widths], 2)
        parts = zip(
            rest, self.ids.split([table.positions for table in tables], 1), tables, strict=True
        )
        return g, [Indexed(h.unflatten(2, (T, D)), ids, V) for h, ids, (_, T, D, V) in parts]

    def gram(self, other: "Packed | None" = None, dtype: torch.dtype = torch.float64) -> Tensor:
        """J₁J₂ᵀ [N, C, M, D]; without `other`, JJᵀ."""
        one, two = (self, self) if other is None else align([self, other])
        (g, lookups), (h, others) = one._parts(), two._parts()
        a, b = (None, None) if other is None else (two.a, h)
        total = kernels.cross_gram(one.a, g, a, b, one.layout.segments, dtype)
        return sum((u.gram(v, dtype) for u, v in zip(lookups, others, strict=True)), total)

    def self_gram(self, diagonal: bool = False, dtype: torch.dtype = torch.float64) -> Tensor:
        """J[n]J[n]ᵀ [N, C, C], or its diagonal [N, C]."""
        (g, lookups), segments = self._parts(), self.layout.segments
        total = kernels.self_gram(self.a, g, segments, diagonal, dtype)
        return sum((row_gram(term.rows(), diagonal, dtype) for term in lookups), total)

    def unpack(self) -> Jacobian:
        blocks: dict[str, list[Term]] = {name: [] for name in self.sizes}
        g, lookups = self._parts()
        blocks |= {table.weight: [t] for table, t in zip(self.layout.tables, lookups, strict=True)}
        parts = list(split(self.a, g, flatten(self.layout.segments)))
        for (weight, bias, _, transposed), (a, g) in zip(self.layout.slots, parts, strict=False):
            blocks[weight] = [Outer(g, a[..., :-1] if bias else a, transposed=transposed)]
            if bias:
                blocks[bias] = [Bias(g)]
        if self.layout.formed:
            pieces = parts[-1][1].split([self.sizes[name] for name in self.layout.formed], -1)
            blocks |= {name: [Dense(g)] for name, g in zip(self.layout.formed, pieces, strict=True)}
        return Jacobian(self.outputs.to(self.g.dtype), self.sizes, blocks, self.g.shape[1])


def row_gram(rows: Tensor, diagonal: bool, dtype: torch.dtype) -> Tensor:
    """Each example's products of its rows [N, C, D]."""
    segments = [Segment(1, 0, rows.shape[2])]
    return kernels.self_gram(rows.new_empty(len(rows), 0), rows, segments, diagonal, dtype)


def _table(name: str, uses: list[list[Term]]) -> Table | None:
    """The table of an embedding whose examples each use a small part of it."""
    lookups = [[term for term in terms if isinstance(term, Indexed)] for terms in uses]
    if not any(lookups) or list(map(len, lookups)) != list(map(len, uses)):
        return None
    T, first = (
        max(sum(t.ids.shape[1] for t in terms) for terms in lookups),
        max(lookups, key=len)[0],
    )
    return Table(name, T, first.g.shape[3], first.entries) if first.entries > 2 * T else None


def _factored(name: str, uses: list[list[Term]]) -> Slot | None:
    """The slot of a block that is cheaper factored than formed, given each Jacobian's terms.

    An entry of a Gram takes T² products of length O when factored, and one of length I·O when
    formed. Factors also take I / T times less memory, which is worth a factor of two in work.
    """
    widths, positions = set(), 0
    for terms in uses:
        total = 0
        for term in terms:
            if not isinstance(term, Outer | Patches) or term.groups > 1:
                return None
            T, I, O = term.sizes
            total += T
            widths.add((I, O, term.transposed))
        positions = max(positions, total)
    if len(widths) != 1:
        return None
    I, O, transposed = widths.pop()
    return Slot(name, None, Segment(positions, I, O), transposed) if positions**2 <= 2 * I else None


def plan(jacobians: Sequence[Jacobian]) -> Layout:
    """One layout that holds each of the Jacobians."""
    sizes = jacobians[0].sizes
    factored, tables = list[Slot](), list[Table]()
    formed: dict[str, tuple[int, ...]] = {}
    sources: dict[str, tuple[int, ...]] = {}
    for name in sizes:
        uses = [jacobian.blocks[name] for jacobian in jacobians]
        sources[name] = tuple(id(term.g) for terms in uses for term in terms)
        if slot := _factored(name, uses):
            factored.append(slot)
        elif table := _table(name, uses):
            tables.append(table)
        elif sources[name]:
            formed[name] = sources[name]
    # A dense block that is the very g of a weight's block is that layer's bias.
    biases = {source: name for name, source in formed.items()}
    slots = []
    for name, _, (T, I, O), transposed in factored:
        bias = biases.pop(sources[name], None) if T == 1 else None
        if bias:
            del formed[bias]
        slots.append(Slot(name, bias, Segment(T, I + bool(bias), O), transposed))
    if not slots and not formed and not tables:
        raise ValueError("the model's output depends on none of its trainable parameters")
    if not slots and not formed:  # the kernels need a segment: one column of zeros
        return Layout((), (), (Segment(1, 0, 1),), tuple(tables))
    dense = [Segment(1, 0, sum(sizes[name] for name in formed))] if formed else []
    segments = *(slot.segment for slot in slots), *dense
    return Layout(tuple(slots), tuple(formed), segments, tuple(tables))


def pack(jacobian: Jacobian, layout: Layout | None = None) -> Packed:
    layout = layout or plan([jacobian])
    N, C, _ = jacobian.shape
    ones = jacobian.outputs.new_ones(N, 1)
    a_parts, g_parts = [], []
    for weight, bias, (T, I, O), _ in layout.slots:
        # Uses join along T, so the cross terms between them are kept.
        for term in jacobian.blocks[weight]:
            assert isinstance(term, Outer | Patches)
            outer = term.outer()
            a_parts += [outer.a.flatten(1), ones] if bias else [outer.a.flatten(1)]
            g_parts.append(outer.g.flatten(2))
            T -= outer.a.shape[1]
        if T:
            a_parts.append(ones.new_zeros(N, T * I))
            g_parts.append(ones.new_zeros(N, C, T * O))
    g_parts += [jacobian.block(name) for name in layout.formed]
    g_parts, ids = g_parts or [ones.new_zeros(N, C, 1)], ones.new_empty(N, 0, dtype=torch.long)
    for weight, T, D, entries in layout.tables:
        lookups = [term for term in jacobian.blocks[weight] if isinstance(term, Indexed)]
        unused = Indexed(ones.new_empty(N, C, 0, D), ids[:, :0], entries)
        lookup = Indexed.joined([unused, *lookups], T)
        g_parts.append(lookup.g.flatten(2))
        ids = torch.cat([ids, lookup.ids], 1)
    a = torch.cat(a_parts, 1) if a_parts else ones[:, :0]
    return Packed(jacobian.outputs, a, joined(g_parts, 2), ids, layout, jacobian.sizes)


def align(parts: Sequence[Packed]) -> Sequence[Packed]:
    """Bring to one layout. Layouts differ when sequence lengths or a model's branches do."""
    if all(part.layout == parts[0].layout for part in parts):
        return parts
    jacobians = [part.unpack() for part in parts]
    layout = plan(jacobians)
    return [
        part if part.layout == layout else pack(jacobian, layout)
        for part, jacobian in zip(parts, jacobians, strict=True)
    ]


def side_by_side(parts: Sequence[Packed]) -> Packed:
    """Join groups of the same examples' columns."""
    return replace(parts[0], g=joined([part.g for part in parts], 1)) if parts[1:] else parts[0]


def cat(parts: Sequence[Packed]) -> Packed:
    """Join along the examples."""
    if len(parts) == 1:
        return parts[0]
    parts = align(parts)
    whole = {f: joined([getattr(part, f) for part in parts]) for f in ("outputs", "a", "g", "ids")}
    return replace(parts[0], **whole)  # type: ignore[arg-type]
