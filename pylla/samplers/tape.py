"""The ATen calls of a function, recorded once and then run again on the same buffers.

On a small density, most of a gradient's time goes to Python, to building and walking autograd's
graph, and to views and allocations. A tape has none of those.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Past this the arithmetic decides the time, and keeping every intermediate only costs memory.
_MAX_BYTES = 2**25
_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}
_REALLOCATING = {"resize_", "resize_as_", "set_"}
_SHAPE_ONLY = {"empty_like", "ones_like", "zeros_like", "full_like", "new_zeros", "new_ones"}
# These hand a tensor's values to code that no tape sees.
_ESCAPES = {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"}
_ESCAPES |= {"__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "register_hook", "apply_"}
_ESCAPES |= {"map_", "map2_", "tensor_split", "ctc_loss", "_pack_padded_sequence"}
# These copy the tensors in a list out of sight, and the legacy constructors do so by `_READS`.
_BUILDERS = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"}
_READS = {"item", "__bool__", "__int__", "__index__", "__float__", "__complex__"}


class _Step(NamedTuple):
    call: Callable[[], Any]
    read: set[int]  # buffers, by `_memory`
    written: set[int]  # none, for a step that only checks a value
    mutates: bool = False


def same(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _expect(call: Callable[[], Any], expected: Any) -> None:
    if call() != expected:
        raise RuntimeError("the function would now take another branch than the recorded one")


def _overwrite(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    found = call()
    values = [found] if isinstance(found, Tensor) else [x for x in found if x is not None]
    for output, value in zip(outputs, values, strict=True):
        output.copy_(value)


def _direct(name: str, args: Sequence[Any], kwargs: Any, out: Tensor) -> Callable[[], Any] | None:
    """torch's own binding with `out=`, the quickest way to an op, if it gives the same result."""
    if name in ("add", "sub", "mul", "div") and isinstance(args[1], int | float):
        args = (args[0], torch.tensor(args[1], dtype=out.dtype, device="cpu"), *args[2:])
    if name == "pow" and isinstance(args[1], int | float) and args[1] in (1, 2):
        name, args = "mul", (args[0], args[0] if args[1] == 2 else out.new_ones(()))
    trial = torch.empty_like(out)
    try:
        call = partial(getattr(torch._C._VariableFunctions, name), *args, **kwargs)
        call(out=trial)
    except (AttributeError, TypeError, RuntimeError):
        return None
    return partial(call, out=out) if same(trial, out) else None


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.owned: set[int] = set()
        self.bytes, self.sound = 0, True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, which takes longer than many a run."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An op that raises is a branch too, if the function catches it.
        sound, self.sound = self.sound, False
        result = op(*args, **(kwargs or {}))
        if sound:
            with torch._C.DisableTorchFunction():
                self.sound = self._record(op, args, kwargs or {}, result)
        return result

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any) -> bool:
        name, inputs, outputs = op._opname, _tensors((args, kwargs)), _tensors(result)
        plain = all(
            type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and x.is_cpu
            for x in inputs + outputs
        )
        # Indexing is tagged as dynamic for its masks alone.
        gathers = name == "index" and all(x.dtype == torch.int64 for x in inputs[1:])
        if not plain or op.namespace != "aten" or name in _REALLOCATING:
            return False
        if _UNREPEATABLE.intersection(op.tags) and not gathers:
            return False
        read, written = set(map(_memory, inputs)), set(map(_memory, outputs))
        mutates = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if outputs and written <= read and not mutates:
            return True  # A view of a buffer stays one.
        # Aliases, whose shapes no later op can change.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs, outputs))
        call: Callable[[], Any] = partial(op, *args, **kwargs)
        if mutates:
            self.steps.append(_Step(call, read, written, mutates))
            return bool(written) and written <= self.owned
        if not outputs:
            self.steps.append(_Step(partial(_expect, call, result), read, written))
            return True
        self.owned |= written
        self.bytes += sum(x.nbytes for x in outputs)
        out = outputs[0]
        if name in ("select_backward", "slice_backward"):
            part = getattr(torch.ops.aten, name.removesuffix("_backward"))(out, *args[2:])
            self.steps.append(_Step(out.zero_, set(), written))
            call = partial(part.copy_, args[0])
        else:
            direct = _direct(name, args, kwargs, out) if isinstance(result, Tensor) else None
            call = direct or partial(_overwrite, call, outputs)
        self.steps.append(_Step(call, set() if name in _SHAPE_ONLY else read, written))
        return not written & read and self.bytes <= _MAX_BYTES


def _needed(steps: list[_Step], varying: set[int], wanted: set[int]) -> list[Callable[[], Any]]:
    """The calls that lead from varying buffers to wanted ones. The others' results stand."""
    spoiled, live, calls = set().union(*(s.written for s in steps if s.mutates)), [], []
    for step in steps:
        if step.read & varying or step.written & spoiled:
            live.append(step)
            varying |= step.written
    for step in reversed(live):
        if step.written & wanted or not step.written:
            calls.append(step.call)
            wanted |= step.read
    return calls[::-1]


def _lists_tensors(name: str, arguments: list[Any]) -> bool:
    if name.endswith("item__") and isinstance(arguments[1], tuple):
        arguments = list(arguments[1])
    return any(_tensors(x) for x in arguments if not isinstance(x, Tensor))


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, before = getattr(func, "__name__", None), len(self.recorder.steps)
        result = func(*args, **(kwargs or {}))
        if (
            name in _ESCAPES
            or (name in _READS and len(self.recorder.steps) == before)
            or (name in _BUILDERS and _lists_tensors(name, [*args, *(kwargs or {}).values()]))
        ):
            self.recorder.sound = False
        return result


class Tape:
    """`function(*inputs)`, which returns tensors. Call it only if it is `sound`.

    With `fold`, what follows from other tensors than the inputs is not computed again.
    """

    def __init__(
        self, function: Callable[..., tuple[Tensor, ...]], inputs: list[Tensor], fold: bool
    ) -> None:
        self.inputs, recorder = [x.detach().clone() for x in inputs], _Recorder()
        with _Watcher(recorder), recorder:
            self.outputs = function(*self.inputs)
        varying, wanted = (set(map(_memory, tensors)) for tensors in (self.inputs, self.outputs))
        if not fold:
            varying |= set().union(*(step.read for step in recorder.steps)) - recorder.owned
        self.steps, self.sound = _needed(recorder.steps, varying, wanted), recorder.sound

    def __call__(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """The outputs, which the next call overwrites."""
        with torch._C._InferenceMode(True):
            for buffer, value in zip(self.inputs, inputs, strict=True):
                buffer.copy_(value)
            for step in self.steps:
                step()
        return self.outputs
