"""Registration of an op with torch.library: dispatch to its forms, fake kernel and autograd."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._autotune import run_fastest, select_fastest
from ._chunks import get_scratch_size
from ._forms import Form, form_for, is_form_forced
from ._precision import use_ieee_float32

_LIBRARY = torch.library.Library("pylla", "DEF")

Outputs = Tensor | tuple[Tensor, ...]
# (arguments, outputs, their gradients, which arguments need one) -> leading arguments' gradients
Backward = Callable[
    [Sequence[Any], Sequence[Tensor], Sequence[Tensor], Sequence[bool]], Sequence[Tensor | None]
]


_ACCUMULATION_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}
HALF_DTYPES = frozenset([torch.float16, torch.bfloat16])
_GPU_FORMS: tuple[Form, ...] = "triton", "reference"


def get_accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """float32 for a half-precision tensor, and otherwise its own dtype."""
    return _ACCUMULATION_DTYPES.get(tensor.dtype, tensor.dtype)


def check_floats(
    op: str, *tensors: Tensor, same_dtype: bool = True, allow_half: bool = False
) -> None:
    """With `allow_half`, float16 and bfloat16 tensors count as float32."""
    first = tensors[0]
    for tensor in tensors:
        dtype = _ACCUMULATION_DTYPES.get(tensor.dtype)
        if dtype is None or not (allow_half or dtype == tensor.dtype):
            half = "float16, bfloat16, " * allow_half
            raise TypeError(f"{op} takes {half}float32 or float64 tensors, got {tensor.dtype}")
        if same_dtype and dtype != _ACCUMULATION_DTYPES[first.dtype]:
            raise TypeError(f"{op} takes tensors of one dtype, got {first.dtype}, {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(f"{op} takes tensors on one device: {first.device}, {tensor.device}")


def allocate_like(tensor: Tensor, *shape: int) -> Tensor:
    """An empty contiguous tensor in the accumulation dtype, by default of `tensor`'s shape."""
    return tensor.new_empty(shape or tensor.shape, dtype=get_accumulation_dtype(tensor))


def _upcast_halves(args: Sequence[Any]) -> list[Any]:
    return [arg.float() if getattr(arg, "dtype", None) in HALF_DTYPES else arg for arg in args]


def _as_tuple(outputs: Outputs) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs


@cache
def _load(package: str, form: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"{package}.{form}"), name)


def _run_form(
    package: str, name: str, allocate: Callable[..., Outputs], args: Sequence[Any], form: Form
) -> Outputs:
    outputs, function = allocate(*args), _load(package, form, name)
    # Any form may call library products.
    with torch._C._DisableAutocast(), use_ieee_float32(args[0].device):
        if form == "reference":
            del outputs
            return function(*_upcast_halves(args))
        function(*(args if form == "triton" else _upcast_halves(args)), *_as_tuple(outputs))
    return outputs


def _list_triton_form(*_: Any) -> tuple[Form, ...]:
    return _GPU_FORMS[:1]


def define(
    package: str,
    schema: str,
    allocate: Callable[..., Outputs],
    list_gpu_forms: Callable[..., tuple[Form, ...]] = _list_triton_form,
) -> Callable[..., Any]:
    """Register an op whose forms are the functions of its name in `package`'s modules.

    `allocate` checks the arguments and returns empty contiguous outputs, so it is also the fake
    kernel. A compiled form takes the arguments and then those outputs, and fills them. Only the
    Triton form receives half-precision tensors. Where that form is the default, the fastest of
    `list_gpu_forms(*args)` runs.
    """
    # A first call caches index tables, which must not lie in the pool of Inductor's CUDA graphs.
    name = _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,))

    def run(*args: Any) -> Outputs:
        form = form_for(args[0].device)
        if form != "triton":
            return _run_form(package, name, allocate, args, form)
        run_form = partial(_run_form, package, name, allocate, args)
        # The reference may return a view, which autograd would forbid writing to.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return run_fastest(name, args, list_gpu_forms(*args), run_form)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pylla::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.pylla, name).default


def _wants_reference(tensor: Tensor) -> bool:
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or form_for(tensor.device) == "reference"
    )


def _reference_gradients(
    reference: Callable[..., Outputs], args: list[Any], grads: Sequence[Tensor], needs: list[bool]
) -> list[Tensor | None]:
    """The backward pass in plain PyTorch, which can be batched and differentiated again."""
    wanted = [index for index, needed in enumerate(needs) if needed]

    def of_wanted(*values: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wanted, values, strict=True))
        return _as_tuple(reference(*(replaced.get(i, arg) for i, arg in enumerate(args))))

    pullback = torch.func.vjp(of_wanted, *(args[index] for index in wanted))[1]
    with torch._C._DisableAutocast(), use_ieee_float32(args[0].device):
        found = dict(zip(wanted, pullback(tuple(grads)), strict=True))
    return [found.get(index) for index in range(len(args))]


def _is_autograd_precise() -> bool:
    """Whether torch's own backward pass would use neither TF32 nor autocast."""
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return not (allows_tf32 or torch._C._is_any_autocast_enabled())


def _run_forward_and_backward(
    function: Callable[..., Outputs], args: Sequence[Any], outputs: Outputs
) -> Sequence[Tensor | None]:
    """The gradients of `function` on detached arguments, unseen by an enclosing checkpoint.

    Raises:
        torch.OutOfMemoryError: If its graph saves far more than the arguments and `outputs`.
    """
    args = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
    tensors = list(filter(torch.is_tensor, args))
    remaining = get_scratch_size(args[0]) + 8 * sum(
        map(torch.numel, (*tensors, *_as_tuple(outputs)))
    )

    def count_saved(tensor: Tensor) -> Tensor:
        nonlocal remaining
        if (remaining := remaining - tensor.numel()) < 0:
            raise torch.OutOfMemoryError
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count_saved, Tensor.detach):
        results = [y for y in _as_tuple(function(*args)) if y.requires_grad]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    # The results serve as their own gradients.
    return torch.autograd.grad(results, leaves, results, allow_unused=True) if results else ()


def define_differentiable(
    package: str,
    schema: str,
    allocate: Callable[..., Outputs],
    backward: Backward,
    *,
    saves_outputs: bool = False,
    is_reference_bounded: Callable[..., bool] = lambda *_: True,
) -> Callable[..., Any]:
    """Register an op with `backward` as its first derivative.

    Forward mode, `torch.func` transforms and higher derivatives go through the reference.
    (`torch.library.custom_op` would give silent zeros under `torch.func.jvp`.) On a GPU the
    reference also runs where it is faster, unless `is_reference_bounded(*args)` says that its
    intermediates are too large.
    """

    def list_gpu_forms(*args: Any) -> tuple[Form, ...]:
        is_candidate = not is_form_forced() and is_reference_bounded(*args)
        return _GPU_FORMS if is_candidate else _GPU_FORMS[:1]

    op = define(package, schema, allocate, list_gpu_forms)
    name = schema.partition("(")[0]

    def reference(*args: Any) -> Outputs:
        return _run_form(package, name, allocate, args, "reference")

    def below_autograd(*args: Any) -> Outputs:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Outputs:
            outputs = below_autograd(*args)
            tensors = [arg for arg in args if arg is None or isinstance(arg, Tensor)]
            ctx.options, ctx.count = args[len(tensors) :], len(tensors)
            ctx.save_for_backward(*tensors, *(_as_tuple(outputs) if saves_outputs else ()))
            return outputs

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            saved, needs = ctx.saved_tensors, list(ctx.needs_input_grad)
            args = [*saved[: ctx.count], *ctx.options]
            batched = any(map(torch._C._functorch.is_legacy_batchedtensor, grads))
            if torch.is_grad_enabled() or batched or _wants_reference(args[0]):
                return tuple(_reference_gradients(reference, args, grads, needs))
            with torch._C._DisableAutocast(), use_ieee_float32(args[0].device):
                found = backward(args, saved[ctx.count :], grads, needs)
            return (*found, *[None] * (len(args) - len(found)))

    Function.__name__ = name

    def record_graph(*args: Any) -> Outputs:
        """On a GPU, the reference's own graph is recorded if both its passes take less time."""
        # Tracing passes tensor subclasses.
        is_eager = type(args[0]) in (Tensor, torch.nn.Parameter)
        if form_for(args[0].device) != "triton" or not is_eager or not _is_autograd_precise():
            return Function.apply(*args)
        functions = {"triton": Function.apply, "reference": reference}
        form = select_fastest(
            f"{name} with backward",
            args,
            list_gpu_forms(*args),
            lambda form: _run_forward_and_backward(functions[form], args, allocate(*args)),
        )
        return functions[form](*args)

    def autograd(*args: Any) -> Outputs:
        if _wants_reference(args[0]):
            return reference(*args)
        if torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in args):
            return record_graph(*args)
        return below_autograd(*args)

    _LIBRARY.impl(name, autograd, "Autograd")
    _LIBRARY.impl(name, reference, "FuncTorchBatchedDecomposition")
    return op
