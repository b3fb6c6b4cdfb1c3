"""An op beside its factored reference, the dense `torch.func` route and the roofline."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from . import measure, oracle
from .measure import Settings
from .op_cases import Case
from .results import Entry

# The dense route takes examples in chunks whose Jacobians fit in the first of these. A cross Gram
# needs all of them at once, and is left out if they pass the second.
_CHUNK_BYTES, _WHOLE_BYTES = 2e8, 2e9
_CHECKED_EXAMPLES = 12


def _outputs(result: Any) -> Sequence[Tensor]:
    return result if isinstance(result, tuple) else (result,)


def _some(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Evenly spaced examples, with the first and the last."""
    for axis in axes:
        n = x.shape[axis]
        x = x.index_select(
            axis, torch.linspace(0, n - 1, min(n, _CHECKED_EXAMPLES)).long().to(x.device)
        )
    return x


def check(case: Case, inputs: Sequence[Tensor]) -> None:
    """Compare the full-size call, and its gradients, with the dense route in float64."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    found = [_some(y, case.example_axes) for y in _outputs(case.op(*inputs))]
    shared, by_example = inputs[: case.shared_inputs], inputs[case.shared_inputs :]
    taken = [*shared, *(_some(x, case.example_axes[:1]) for x in by_example)]
    expected = _outputs(case.dense(*(x.double() for x in taken)))
    pairs = [("the result", *pair) for pair in zip(found, expected, strict=True)]
    u = [torch.randn_like(y) for y in found]
    grads = (torch.autograd.grad(outputs, inputs, u) for outputs in (found, expected))
    pairs += [("a gradient", ours, theirs) for ours, theirs in zip(*grads, strict=True)]
    for what, ours, theirs in pairs:
        eps = max(torch.finfo(dtype).eps for dtype in (ours.dtype, case.products))
        oracle.check(what, ((ours - theirs).norm() / theirs.norm()).detach(), 500 * eps)


def run(case: Case, settings: Settings, peaks: Entry) -> Entry:
    device = settings.device
    torch.manual_seed(0)
    inputs = case.draw(partial(torch.randn, device=device))
    check(case, inputs)
    forward = partial(case.op, *inputs)
    outputs = _outputs(forward())
    leaves = [x.detach().requires_grad_() for x in inputs]
    u = [torch.randn_like(y) for y in outputs]

    def both(call: Callable[[], Any]) -> list[float]:
        ours = measure.time_warm_call(call, settings)
        with kernels.use("reference"):
            return [ours, measure.time_warm_call(call, settings)]

    def backward() -> object:
        return torch.autograd.grad(case.op(*leaves), leaves, u)

    if settings.is_warm_up:
        backward()
        return {}
    entry: Entry = {"forward": both(forward), "backward": both(backward)}
    if jacobian_bytes := case.jacobian_entries * case.products.itemsize:
        whole = len(case.example_axes) == 2
        chunk_count = 1 if whole else ceil(jacobian_bytes / _CHUNK_BYTES)
        shared, by_example = inputs[: case.shared_inputs], inputs[case.shared_inputs :]
        chunk = [*shared, *(x.chunk(chunk_count)[0] for x in by_example)]
        if not whole or jacobian_bytes < _WHOLE_BYTES:
            each = measure.time_warm_call(
                lambda: case.dense(*(x.to(case.products) for x in chunk)), settings, least=1
            )
            entry["dense"] = each * len(inputs[-1]) / len(chunk[-1])
    entry["memory"] = [measure.peak_memory(forward, device)]
    with kernels.use("reference"):
        entry["memory"].append(measure.peak_memory(forward, device))
    entry["dtype"], entry["flops"] = str(case.products).removeprefix("torch."), float(case.flops)
    entry["bytes"] = sum(x.nbytes for x in (*inputs, *outputs))
    return with_share(entry, peaks)


def with_share(entry: Entry, peaks: Entry) -> Entry:
    """The entry, with the least time that the roofline allows as a "share" of the op's."""
    floor = max(entry["flops"] / peaks[entry["dtype"]], entry["bytes"] / peaks["bandwidth"])
    return entry | {"share": floor / entry["forward"][0]}
