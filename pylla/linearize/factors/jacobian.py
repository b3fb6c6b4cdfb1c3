"""The factored Jacobian: for each parameter, a sum of terms."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from operator import itemgetter

import torch
from torch import Tensor

from ..._utils import memory
from ...kernels._op import get_accumulation_dtype
from ..model.precision import use_full_precision
from .blocks import compute_block_squared_norms, concatenate_terms
from .terms import MAX_CONCATENATED_WIDTH, Bias, Dense, Term

# From a parameter's name and terms, whether a caller contracts them without forming their block.
FactoredTest = Callable[[str, Sequence[Term]], bool]


@dataclass(frozen=True, slots=True)
class Jacobian:
    """The derivatives of C outputs of N examples in P parameters, never stored as [N, C, P].

    Attributes:
        outputs: The model's outputs on the N examples.
        sizes: Each parameter's name and number of elements, in the model's order.
        blocks: Each parameter's terms, one for each use. An unused parameter has none.
        columns: C.
        continues: Whether it holds further outputs of the examples that the last one held.
    """

    outputs: Tensor
    sizes: dict[str, int]
    blocks: dict[str, list[Term]]
    columns: int
    continues: bool = False

    @classmethod
    def from_dense(cls, outputs: Tensor, dense: Tensor, sizes: dict[str, int]) -> "Jacobian":
        parts = zip(sizes, dense.split(list(sizes.values()), 2), strict=True)
        return cls(outputs, sizes, {name: [Dense(g)] for name, g in parts}, dense.shape[1])

    def __len__(self) -> int:
        return self.outputs.shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.columns, sum(self.sizes.values())))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Jacobian":
        blocks = {name: [t.map(function) for t in terms] for name, terms in self.blocks.items()}
        return replace(self, outputs=function(self.outputs), blocks=blocks)

    def __getitem__(self, rows: slice | Tensor) -> "Jacobian":
        return self._map(itemgetter(rows))

    def to(self, dtype: torch.dtype) -> "Jacobian":
        return self._map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def of_slots(self, outputs: Tensor, examples: Tensor, slots: Tensor, count: int) -> "Jacobian":
        """A row for each of these examples' slots, given that the columns are `count` slots."""

        def picked(term: Term) -> Term:
            shared = {
                name: value[examples] for name, value in term.factors().items() if name != "g"
            }
            return replace(term, g=term.g.unflatten(1, (count, -1))[examples, slots], **shared)

        blocks = {name: list(map(picked, terms)) for name, terms in self.blocks.items()}
        return replace(self, outputs=outputs, blocks=blocks, columns=self.columns // count)

    def is_formed(self, name: str) -> bool:
        """Whether weighted products form this parameter's block."""
        terms = self.blocks[name]
        return any(term.is_formed or (len(terms) > 1 and term.is_flat) for term in terms)

    def pieces(
        self, elements: int, singly: bool = False, stays_factored: FactoredTest | None = None
    ) -> Iterator["Jacobian"]:
        """Runs of examples whose shared weights' blocks, once formed, fit so many elements.

        If they are formed `singly`, each must fit a quarter of that, to stay in the cache. A block
        for which `stays_factored` holds does not count.
        """
        sizes = [
            size
            for name, size in self.sizes.items()
            if self.is_formed(name)
            and not (stays_factored and stays_factored(name, self.blocks[name]))
        ]
        formed = min(sum(sizes), 4 * max(sizes, default=0)) if singly else sum(sizes)
        step = max(1, elements // max(1, formed * self.columns))
        if step >= len(self):
            return iter([self])
        return (self[at : at + step] for at in range(0, len(self), step))

    def block(self, name: str) -> Tensor:
        """One parameter's part as a plain tensor [N, C, p]."""
        with use_full_precision(self.outputs.device):
            parts = [term.dense() for term in self.blocks[name]]
        if not parts:
            return self.outputs.new_zeros(len(self), self.columns, self.sizes[name])
        return sum(parts[1:], parts[0])

    def term(self, name: str) -> Term:
        """One parameter's part as one term, so that its square keeps the cross terms."""
        return concatenate_terms(self.blocks[name]) or Dense(self.block(name))

    def compute_squared_norms(self) -> Tensor:
        """‖J[n, c]‖² [N, C] over all parameters, in float32 or wider, from the factors in place."""
        dtype = get_accumulation_dtype(self.outputs)
        squares, narrow_blocks = [], []
        with use_full_precision(self.outputs.device):
            for name, terms in self.blocks.items():
                match terms:
                    case [Bias() as bias]:
                        narrow_blocks.append(bias.dense(dtype))
                    case [Dense() as term] if self.sizes[name] <= MAX_CONCATENATED_WIDTH:
                        narrow_blocks.append(term.dense())
                    case [_, *_]:
                        squares.append(compute_block_squared_norms(terms, self.sizes[name]))
            if narrow_blocks:
                squares.append(torch.cat(narrow_blocks, 2).to(dtype).square_().sum(2))
        if not squares:
            return self.outputs.new_zeros(self.shape[:2], dtype=dtype)
        return torch.stack(squares).sum(0)

    def dense(self) -> Tensor:
        """The plain tensor [N, C, P], with parameters flattened in the model's order."""
        return memory.joined([self.block(name) for name in self.sizes], 2)

    def jvp(self, v: Tensor) -> Tensor:
        """Jv [N, C] for v [P], or [N, C, K] for K directions [K, P]."""
        if v.ndim == 1:
            return self.jvp(v[None])[..., 0]
        if v.shape[1:] != self.shape[2:]:
            raise ValueError(f"v must be [{self.shape[2]}] or rows of it, got {list(v.shape)}")
        pairs = zip(self.blocks.values(), v.split(list(self.sizes.values()), 1), strict=True)
        parts = (term.push(part) for terms, part in pairs for term in terms)
        with use_full_precision(v.device):
            return sum(parts, v.new_zeros(*self.shape[:2], len(v)))

    def vjp(self, u: Tensor) -> Tensor:
        """Jᵀu [P] for u [N, C], or [K, P] for K of them [N, C, K]."""
        if u.ndim == 2:
            return self.vjp(u[..., None])[0]
        if u.shape[:-1] != self.shape[:2]:
            raise ValueError(f"u must begin with {list(self.shape[:2])}, got {list(u.shape)}")
        return self.add_vjp(u, u.new_zeros(u.shape[2], self.shape[2]))

    def add_vjp(self, u: Tensor, total: Tensor) -> Tensor:
        """Add Jᵀu to `total` [K, P] in place."""
        start = 0
        with use_full_precision(u.device):
            for name, size in self.sizes.items():
                for term in self.blocks[name]:
                    total[:, start : start + size] += term.pull(u)
                start += size
        return total


def _outline(term: Term) -> list[object]:
    values = [type(term), *(getattr(term, field.name) for field in fields(term))]
    return [value.shape[1:] if isinstance(value, Tensor) else value for value in values]


def cat(parts: Sequence[Jacobian]) -> Jacobian:
    """Join along the examples. A block whose terms differ between the parts becomes dense."""
    first = parts[0]
    if len(parts) == 1:
        return first
    joined: dict[tuple[int, ...], Tensor] = {}  # a layer's weight and bias share their g

    def join(terms: Sequence[Term], factor: str) -> Tensor:
        group = [getattr(term, factor) for term in terms]
        key = tuple(map(id, group))
        if key not in joined:
            joined[key] = torch.cat(group)
        return joined[key]

    blocks: dict[str, list[Term]] = {}
    for name in first.sizes:
        outlines = [[_outline(term) for term in part.blocks[name]] for part in parts]
        if all(outline == outlines[0] for outline in outlines):
            blocks[name] = [
                replace(terms[0], **{factor: join(terms, factor) for factor in terms[0].factors()})
                for terms in zip(*(part.blocks[name] for part in parts), strict=True)
            ]
        else:
            blocks[name] = [Dense(torch.cat([part.block(name) for part in parts]))]
    return replace(first, outputs=torch.cat([part.outputs for part in parts]), blocks=blocks)
