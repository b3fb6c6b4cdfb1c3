"""A step as a CUDA graph, which spares the host from launching its hundreds of small kernels."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..._utils import checks
from ..._utils.inputs import tensors_in

Step = Callable[..., Sequence[Tensor]]

# Steps of one layout before a graph is worth recording. They also compile and tune the kernels.
_WARM_UP = 8
_HOST_TAGS = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}


class HostWaits(TorchDispatchMode):
    """Lists the operations that wait for the device or draw numbers, which no graph can replay."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = list(tensors_in(args))
        # Indexing is tagged as dynamic for its masks alone.
        gathers = op is torch.ops.aten.index.Tensor and all(t.dtype != torch.bool for t in given)
        dynamic = torch.Tag.dynamic_output_shape in op.tags and not gathers
        devices = {t.device for t in given if t.ndim or not t.is_cpu or op._opname == "_to_copy"}
        devices |= {t.device for t in tensors_in([result])}
        checked = op._opname == "_linalg_check_errors"
        # `torch.tensor(values, device=...)` copies from the host before any mode sees the result.
        copies = len(devices) > 1 or (op._opname == "lift_fresh" and not result.is_cpu)
        if dynamic or checked or copies or _HOST_TAGS.intersection(op.tags):
            self.found.append(str(op))
        return result


def capture(step: Step, inputs: Sequence[Tensor]) -> Step:
    """`step` for inputs like these. Its outputs are overwritten by its next call."""
    buffers, graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
    # A failed capture leaves its stream current, so the outer context restores the caller's.
    device = buffers[0].device
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries allocate their workspaces for each stream
            step(*buffers)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = step(*buffers)

    def replay(*values: Tensor) -> Sequence[Tensor]:
        torch._foreach_copy_(buffers, list(values))
        graph.replay()
        return outputs

    return replay


class Replayer:
    """Runs steps, and replays those of the commonest layout if a graph gives the same results."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, Step | None] = {}

    def __call__(self, step: Step, inputs: Sequence[Tensor], layout: Hashable) -> Sequence[Tensor]:
        """`layout` must be equal only for steps that do the same to inputs of the same shapes."""
        if not checks.defers(inputs[0]):
            return step(*inputs)
        layout = layout, *(tensor.shape for tensor in inputs)
        if graph := self._graphs.get(layout):
            return graph(*inputs)
        self._counts[layout] += 1
        if self._graphs or self._counts[layout] <= _WARM_UP:
            return step(*inputs)
        with HostWaits() as waits:
            expected = step(*inputs)
        self._graphs[layout] = None if waits.found else self._checked(step, inputs, expected)
        return expected

    @staticmethod
    def _checked(step: Step, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Step | None:
        try:
            graph = capture(step, inputs)
        except RuntimeError:  # a kernel of the model's own cannot be captured
            return None
        pairs = zip(graph(*inputs), expected, strict=True)
        return (
            graph
            if all(torch.dist(one, other) <= 1e-3 * other.norm() for one, other in pairs)
            else None
        )
