"""Model and inputs to Jacobians, a tile of rows and a group of columns at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from math import isqrt

import torch
from torch import Tensor, nn

from .._utils import checks, inputs, memory
from .._utils.cotangents import Along, Cotangents, Projection
from .._utils.inputs import Inputs
from .._utils.transfer import send_tensor
from . import forward
from .backward import Pullback
from .factors.jacobian import Jacobian, cat
from .factors.packed import Packed
from .model.adapter import Convention, call
from .network import Network
from .router import Router, few_rows
from .tiles import Form, Request, Tile, concatenated, parts, slices
from .trace_profile import Footprint, measure

# Where columns may come in groups, rows are counted as if there were no more than these.
_GROUP = 16

UNREACHED = (
    "the model's output depends on none of its uncertain parameters; does it run under no_grad, "
    "or detach them?"
)


class Linearizer(Network):
    """Takes a network's Jacobians, which are differentiable in inputs that require gradients.

    A row is an example; if the outputs have positions, it is one position of one example.

    Args:
        memory_budget: Bytes of working memory to aim for, whatever the size of a batch.
    """

    def __init__(
        self,
        model: nn.Module,
        memory_budget: int | None = None,
        names: Sequence[str] | None = None,
        indices: Tensor | None = None,
        convention: Convention = Convention(),  # noqa: B008
    ) -> None:
        super().__init__(model, names, indices, convention)
        self.memory_budget = memory.budget(memory_budget, self.module, self.device)
        self._router = Router(self)
        self._footprints: dict[Hashable, Footprint] = {}
        self._forward_mode: dict[int, bool] = {}  # whether it is right, for each program

    def footprint(self, x: Inputs) -> Footprint:
        """Measured, and the model probed, on three rows of the first input of each shape."""
        shape, router = inputs.row_shape(x), self._router
        if (shape, len(router.dense)) not in self._footprints:
            found = measure(router, *router.trace(self.prepare(few_rows(x))), self.paired)
            found = found._replace(head=found.head and not self.subnetwork)
            self._footprints[shape, len(router.dense)] = found
        return self._footprints[shape, len(router.dense)]

    @property
    def routes(self) -> dict[str, str] | None:
        """How each parameter's derivatives were taken, if any have been."""
        found = [footprint.routes for footprint in self._footprints.values()]
        used = {k: v for routes in found for k, v in routes.items() if v != "unused"}
        return found[0] | used | dict.fromkeys(self._router.dense, "dense") if found else None

    @property
    def has_run(self) -> bool:
        return bool(self._footprints)

    def check_reached(self, gather: Callable[..., list[bool]] | None = None) -> None:
        """Refuse a model none of whose outputs so far has depended on an uncertain parameter, here
        or in any process that `gather` asks.

        Call it after all of the data: one chunk may well take a branch without such a parameter.
        """
        reached = self._router.reached
        if not any(gather(reached, self.device) if gather else [reached]):
            raise ValueError(UNREACHED)

    def outputs(self, x: Inputs, vector: Tensor | None = None) -> Tensor:
        """The model's outputs alone [rows, C], at its own uncertain weights or at `vector`."""
        cost = self.footprint(x)
        chunks = slices(inputs.count(x), self.memory_budget // cost.forward)
        switch = self.precision.mean_switch if vector is None else self.precision.default_switch
        model = partial(self.model, switch=switch)
        with self.at(vector):
            found = [call(model, self.prepare(inputs.take(x, rows))) for rows in chunks]
        return concatenated(found, 0).reshape(inputs.count(x) * cost.rows, -1)

    def count_outputs(self, x: Inputs) -> int:
        """K, the number of uncertain outputs."""
        return self.footprint(x).outputs

    def count_rows(self, x: Inputs) -> int:
        return inputs.count(x) * self.footprint(x).rows

    def blank_outputs(self, x: Inputs) -> Tensor:
        """A tensor with the outputs' shape and device, and no content."""
        width = self.count_outputs(x) * (1 + self.paired)
        return torch.empty((), device=self.device).expand(self.count_rows(x), width)

    def packed_bytes(self, x: Inputs) -> int:
        """The size of a packed Jacobian for each cotangent of each row like x's."""
        return self.footprint(x).packed

    def chunk_rows(self, x: Inputs, columns: int | None = None, width: int = 0) -> int:
        """How many examples like x's fit the budget, with `width` more float64s for each column."""
        cost = self.footprint(x)
        return self._fitting(cost, columns or cost.rows * cost.outputs, Form(width, packed=True))

    def _fitting(self, cost: Footprint, columns: int, form: Form) -> int:
        rows = self.memory_budget // (cost.forward + columns * form.column_bytes(cost))
        if self.device.type == "cpu":  # one layer's gradients should stay in the cache
            room = max(self.memory_budget, memory.MEMORY_BUDGET) // 6
            rows = min(rows, room // (columns * cost.tangent))
        return max(1, rows)

    def traced_rows(self, x: Inputs, along: Along | None, form: Form) -> int:
        """How many examples like x's `tiles` takes through the model at once."""
        cost = self.footprint(x)
        R = along.columns if along else cost.outputs
        if form.onto is not None and self._pushes(x, along, form):
            room = self._tangents(cost, form.onto)
            held = self.memory_budget // (16 * cost.rows * cost.outputs * max(1, form.width))
            return max(1, min(held, max(isqrt(2 * room), room // len(form.onto))))
        if cost.rows > 1 and along and along.summed:
            return self._fitting(cost, R, form)
        if cost.head:
            return max(1, self.memory_budget // cost.forward)
        grouped = cost.rows == 1 and form.splits
        return self._fitting(cost, min(R, _GROUP) if grouped else R * cost.rows, form)

    def jacobians(
        self, x: Inputs, along: Along | None = None, width: int = 0, formed: bool = True
    ) -> Iterator[Jacobian]:
        """The Jacobians of successive rows of x, small enough to be `formed` if they will be."""
        return parts(self.tiles(x, along, Form(width, formed=formed)))

    def packed(self, x: Inputs, along: Along | None = None, width: int = 0) -> Iterator[Packed]:
        """The same, packed."""
        return parts(self.tiles(x, along, Form(width, packed=True)))

    def features(self, x: Inputs, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs [rows, C], and J Vᵀ [rows, K, S] for V [S, P]."""
        found = cat(list(parts(self.tiles(x, None, Form(onto=directions)))))
        return found.outputs, found.dense()

    def tiles(
        self, x: Inputs, along: Along | None, form: Form, keep: Tensor | None = None
    ) -> Iterator[Tile]:
        """Use each tile up before asking for the next.

        If the outputs have positions, `keep` [N, T] may say which rows there are.
        """
        cost, N, done = self.footprint(x), inputs.count(x), 0

        def cotangents(f: Tensor) -> Cotangents:
            nonlocal done
            if along is None:
                return Projection(f.new_ones(len(f), cost.outputs))
            return along.cotangents(f.detach(), slice(done, done := done + len(f)))

        for rows in slices(N, self.traced_rows(x, along, form)):
            chunk = self.prepare(x if rows == slice(0, N) else inputs.take(x, rows))
            kept = None
            if keep is not None:
                kept = send_tensor(keep[rows].flatten().nonzero()[:, 0], self.device)
            if kept is not None and not len(kept):
                continue
            columns, summed = (along.columns, along.summed) if along else (cost.outputs, False)
            request = Request(cost, form, kept, cotangents, columns, summed and cost.rows > 1)
            if self._pushes(x, along, form) and self._has_forward_mode(chunk):
                yield self._pushed(chunk, request)
            else:
                yield from Pullback(self, self._router, chunk, request, self.memory_budget).tiles()

    def _pushes(self, x: Inputs, along: Along | None, form: Form) -> bool:
        """Whether to take features by forward mode, where a direction costs about two passes."""
        cost = self.footprint(x)
        columns = cost.rows * (along.columns if along else cost.outputs)
        if form.onto is None or 2 * len(form.onto) > columns or (along and along.summed):
            return False
        verdicts = self._forward_mode.values()
        return all(verdicts) if verdicts else self._has_forward_mode(x)

    def _has_forward_mode(self, x: Inputs) -> bool:
        """Forward mode is not watched, so a few rows are traced and probed in its stead."""
        rows = self.prepare(inputs.apply(Tensor.detach, inputs.take(x, slice(3))))
        if (program := self._router.trace(rows)[0].program) not in self._forward_mode:
            rows = inputs.copy(rows, self._router.channels_last)
            checks.settle()  # NaN would fail the comparison
            self._forward_mode[program] = forward.agrees(self, rows)
        return self._forward_mode[program]

    def _pushed(self, x: Inputs, request: Request) -> Tile:
        cost, form, kept, cotangents, *_ = request
        assert form.onto is not None
        group = slices(len(form.onto), self._tangents(cost, form.onto) // inputs.count(x))[0].stop
        with torch.set_grad_enabled(any(tensor.requires_grad for tensor in inputs.tensors(x))):
            x = inputs.copy(x, self._router.channels_last)
            outputs, tangents = forward.push(self, x, form.onto, group)
            outputs = self.model.correct_means(outputs, x, self.precision.default_switch)
        inputs.check_finite(outputs, "the model's outputs")
        outputs = outputs.reshape(len(outputs) * cost.rows, -1)
        tangents = tangents.reshape(*outputs.shape, -1)[:, : cost.outputs]
        if kept is not None:
            outputs, tangents = outputs[kept], tangents[kept]
        mixing = cotangents(outputs)
        mixing = mixing.to(tangents) if isinstance(mixing, Tensor) else mixing
        return Tile.of_features(outputs, mixing @ tangents)

    def _tangents(self, cost: Footprint, directions: Tensor) -> int:
        """How many pairs of an example and a direction forward mode takes at once.

        A share of the directions' own size buys enough examples to repay reading them.
        """
        return max(self.memory_budget, directions.nbytes // 2) // cost.tangent
