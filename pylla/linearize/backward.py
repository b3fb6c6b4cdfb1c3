"""One chunk's Jacobian by backward passes, in tiles that fit a memory budget."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .._utils import memory
from .._utils.cotangents import Cotangents, rows_of
from .._utils.inputs import Inputs
from .factors.jacobian import Jacobian, cat
from .factors.terms import Term
from .head import LastLayer, find_head
from .network import Network
from .router import Router
from .tiles import Request, Tile, slices


class Pullback:
    def __init__(
        self, network: Network, router: Router, x: Inputs, request: Request, budget: int
    ) -> None:
        self._network, self._router, self._request, self._budget = network, router, request, budget
        self._trace, self._runs = router.trace(x)
        if self._trace.positions != request.cost.positions:
            raise ValueError("the shape of the model's outputs must follow from that of its inputs")
        self._N, self._T = N, T = len(self._trace.outputs), request.cost.rows
        self._outputs, self._kept = self._trace.results.reshape(N * T, -1), request.kept
        if T > 1 and self._kept is None:
            self._kept = torch.arange(N * T, device=network.device)

    def tiles(self) -> Iterator[Tile]:
        may_be_head = self._request.cost.head and not (self._request.summed or self._router.dense)
        head = find_head(self._trace, self._runs) if may_be_head else None
        return self._of_head(head) if head else self._of_any()

    def _of_head(self, head: LastLayer) -> Iterator[Tile]:
        (cost, form, _, cotangents, R, _), kept = self._request, self._kept
        sizes, C = self._network.sizes, cost.outputs
        each = 8 * (R * (form.width + 3 * C * (not form.heads)) + 12 * C)
        for span in slices(self._N if kept is None else len(kept), self._budget // each):
            rows = span if kept is None else kept[span]
            f, blocks = self._outputs[rows], {name: list[Term]() for name in sizes}
            blocks |= head.blocks(rows, cotangents(f), form.heads)
            yield Tile.in_form(f, iter([Jacobian(f, sizes, blocks, R)]), form, self._budget)

    def _of_any(self) -> Iterator[Tile]:
        (cost, form, _, cotangents, R, summed), kept = self._request, self._kept
        column, formed = form.column_bytes(cost), 3 * cost.formed * form.formed
        if not form.splits:
            nbytes = R * (2 * cost.packed if form.packed else column + formed)
            what, remedy = f"one Jacobian of {R:,} outputs", "ask for variances or samples"
            memory.check_fits(nbytes, self._network.device, what, remedy, (R, "outputs", 1))
        fits = self._budget // (self._N * column + formed * form.splits)
        # Several examples' positions are together only if all of their columns fit.
        together = self._N > 1 and self._T > 1 and not summed
        columns = slices(R, fits if (form.splits or form.packed) and not together else R)
        spans: list[Tensor | None] = [kept]
        if kept is not None and not (together or summed):
            spans = list(kept.split(max(1, fits // R)))
        for rows in spans:
            f = self._outputs if rows is None else self._outputs[rows]
            groups = map(partial(self._group, f, cotangents(f), rows), columns)
            yield Tile.in_form(f, groups, form, self._budget)

    def _group(
        self, outputs: Tensor, cotangents: Cotangents, rows: Tensor | None, columns: slice
    ) -> Jacobian:
        """The Jacobian of some columns of the examples, or of some of their positions."""
        network, summed = self._network, self._request.summed
        N, T, C = self._N, self._T, outputs.shape[1]
        u = rows_of(cotangents, columns).to(network.dtype)
        u = F.pad(u, (0, C // 2)) if network.paired else u
        if rows is not None:  # each position is back-propagated in a slot of its own
            n, t = rows // T, rows % T
            count = 1 if summed else T if N > 1 else len(rows)
            slots = t * 0 if summed else t if N > 1 else torch.arange(count, device=rows.device)
            blocks, u = u, u.new_zeros(N, count, u.shape[1], T, C)
            u[n, slots, :, t] = blocks
            u = u.flatten(3).flatten(1, 2)
        jacobian = self._router.jacobian(self._trace, self._runs, u, self._request.form.allows_half)
        if network.subnetwork:
            pieces = jacobian.pieces(self._budget // 16)
            jacobian = cat(list(map(network.subnetwork.restrict, pieces)))
        if summed:
            jacobian = replace(jacobian, outputs=jacobian.outputs[:, :C])
        elif rows is not None:
            jacobian = jacobian.of_slots(outputs, n, slots, count)
        return replace(jacobian, continues=True) if columns.start else jacobian
