"""What one example costs, as measured on a trace of a few."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from .._utils import inputs
from .factors import packed
from .factors.indexed import Indexed
from .factors.terms import Dense, Outer, Patches, Term
from .head import find_head
from .router import Router
from .tracing.trace import Trace


class Footprint(NamedTuple):
    """Sizes are in bytes, and from `backward` on they are for each cotangent.

    Attributes:
        outputs: K, the number of uncertain outputs at each position.
        head: Whether the one uncertain layer gives the outputs, entry by entry.
        routes: How each parameter's derivatives are taken.
        tangent: What one direction takes in forward mode.
        formed: The largest block that a weighted product forms.
    """

    outputs: int
    positions: tuple[int, ...]
    head: bool
    ends_in_sigmoid: bool
    ends_in_softmax: bool
    routes: dict[str, str]
    forward: int
    tangent: int
    backward: int
    packed: int
    formed: int

    @property
    def rows(self) -> int:
        """T."""
        return prod(self.positions)


def _route(terms: Sequence[Term]) -> str:
    kinds = {
        "factored"
        if isinstance(t, Outer | Patches)
        else "indexed"
        if isinstance(t, Indexed)
        else "summed"
        for t in terms
    }
    return " + ".join(sorted(kinds)) or "unused"


def measure(router: Router, trace: Trace, runs: Sequence[int], paired: bool) -> Footprint:
    jacobian = router.jacobian(trace, runs, torch.ones_like(trace.outputs)[:, None])
    blocks, (N, width) = jacobian.blocks, trace.outputs.shape
    held = packed.plan([jacobian]).width if any(blocks.values()) else 0
    tapped = sum(use.shape.numel() for use in trace.uses) // N
    given = 3 * sum(size.numel() for size in inputs.row_shape(trace.x))
    forward = (trace.kept + 3 * trace.largest) // N + given
    # The engine's gradients are gathered, then stacked. The dense route takes all cotangents
    # through the whole graph at once.
    passing = min(tapped, 3 * trace.largest // N) if trace.sweeps else tapped
    backward = tapped + passing + width + forward * bool(router.dense)
    # Blocks that come formed are summed from parts, or copied, as they are made.
    terms = (term for terms in blocks.values() for term in terms)
    backward += 3 * sum(term.g.numel() for term in terms if isinstance(term, Dense)) // N
    formed = max(jacobian.sizes[name] * jacobian.is_formed(name) for name in blocks)
    sizes = forward, 4 * trace.largest // N + 3 * width, backward, held, formed
    head = not router.dense and not paired and width > 2 and find_head(trace, runs) is not None
    return Footprint(
        width // prod(trace.positions) // (1 + paired),
        trace.positions,
        head,
        trace.last_node_name == "SigmoidBackward0",
        trace.last_node_name == "SoftmaxBackward0",
        {name: "dense" if name in router.dense else _route(blocks[name]) for name in blocks},
        *(trace.outputs.itemsize * size for size in sizes),
    )
