"""One forward pass that switches from the model's own precision to IEEE float32."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..._utils.inputs import tensors_in
from ...kernels._op import HALF_DTYPES
from ..tracing.rules import RULES
from .attention import run_attention_without_dispatch
from .upcasts import save_half_sources, upcast_transiently


class _Kind(Enum):
    DTYPE = auto()  # the getter of `Tensor.dtype`
    METADATA = auto()  # neither reads nor writes values
    FACTORY = auto()  # takes only the dtype, device or shape from its operand
    VIEW = auto()
    LOOKUP = auto()  # reads few entries of a large operand
    CAST = auto()
    COPY = auto()  # rearranges values without rounding
    IN_PLACE = auto()
    ARITHMETIC = auto()


_NAME_PATTERNS = {
    _Kind.METADATA: r"__(set|delete|len|hash|repr|format|deepcopy|reduce_ex)__|is_\w+|_is_view|size"
    r"|n?dim(ension)?|numel|nelement|stride|(untyped_)?storage(_offset)?|data_ptr|element_size"
    r"|get_device|register_hook|retain_grad|(requires_grad|detach|(un)?squeeze|t|transpose)_",
    _Kind.FACTORY: r"new(_\w+)?|\w+_like",
    _Kind.VIEW: r"__getitem__|__iter__",
    _Kind.LOOKUP: r"embedding|index_select|gather",
    _Kind.CAST: r"to|type|type_as|half|bfloat16|float|cpu|cuda",
    _Kind.COPY: r"clone|pad|cat|stack|repeat|flip",
    _Kind.IN_PLACE: r"\w*[^_]_|__(setitem|i(add|sub|mul|(true|floor)?div|pow|mod))__",
}
_VIEW_PROPERTIES = "T", "mT", "H", "mH", "data", "real"
_GET_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_FLOAT32_ATTENTION = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


@cache
def _classify(func: Any) -> _Kind:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        if func == _GET_DTYPE:
            return _Kind.DTYPE
        is_view = getattr(func.__self__, "__name__", "") in _VIEW_PROPERTIES
        return _Kind.VIEW if is_view else _Kind.METADATA
    for kind, pattern in _NAME_PATTERNS.items():
        if re.fullmatch(pattern, name):
            return kind
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else []
    aliases = [result.alias_info for schema in schemas for result in schema.returns]
    is_view = any(alias is not None and not alias.is_write for alias in aliases)
    return _Kind.VIEW if is_view else _Kind.ARITHMETIC


def _map_operands(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_map_operands(function, item) for item in value)
    if type(value) is dict:
        return {key: _map_operands(function, item) for key, item in value.items()}
    return function(value)


class Upcaster(TorchFunctionMode):
    """Runs operations natively up to the first use of an uncertain parameter, and then in float32.

    After the switch, half-precision operands are upcast for one operation at a time, casts to half
    precision give float32, and autocast is off. Use it as a mode, or call `observe` and `execute`
    from another mode.

    Args:
        native_dtypes: By id, the tensors that the model holds as its uncertain parameters, which
            may be float32 substitutes, and each parameter's own dtype.
        on_switch: Ends the user's TF32 settings.
        upcasts: False if no tensor has half precision, so that only TF32 is switched.
        native_head: Switch after the first uncertain layer instead of before it.

    Attributes:
        is_exact: With `native_head`, whether all results so far equal the native ones.
        has_opaque_use: Whether an `autograd.Function` took a half-precision operand after the
            switch. Its backward pass would mix that with float32 gradients.
    """

    def __init__(
        self,
        native_dtypes: Mapping[int, torch.dtype],
        on_switch: Callable[[], None],
        upcasts: bool,
        native_head: bool = False,
    ) -> None:
        self._native_dtypes, self._on_switch, self._upcasts = native_dtypes, on_switch, upcasts
        self._awaits_head, self._has_reached_parameter = native_head, False
        self._head_dtype: torch.dtype | None = None
        self.has_switched, self.is_exact, self.has_opaque_use = False, native_head, False
        # By id: a half-precision tensor that was written in place, its version, and its float32
        # shadow, which holds the unrounded values and their graph.
        self._shadows: dict[int, tuple[Tensor, int, Tensor]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return run_attention_without_dispatch(*args, **kwargs)
        self.observe(func, (*args, *kwargs.values()))
        return self.execute(func, args, kwargs)

    def switch(self) -> None:
        self.has_switched = self._has_reached_parameter = True
        self._on_switch()

    def observe(self, func: Any, operands: Sequence[Any]) -> None:
        """Switch if this operation is the first to read an uncertain parameter."""
        if self._has_reached_parameter:
            return
        kind = _classify(func)
        if kind in (_Kind.DTYPE, _Kind.METADATA, _Kind.FACTORY):
            return
        read = operands[:1] if kind in (_Kind.CAST, _Kind.VIEW) else operands
        if any(id(tensor) in self._native_dtypes for tensor in tensors_in(read)):
            self._has_reached_parameter = True
            if not self._awaits_head:
                self.switch()

    def execute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one operation in the current precision."""
        if not self._upcasts:
            return func(*args, **kwargs)
        kind = _classify(func)
        if kind is _Kind.METADATA:
            return func(*args, **kwargs)
        if kind is _Kind.DTYPE:  # recurrent layers, for one, compare the dtypes of their operands
            if self.has_switched:
                return self._upcast_argument(args[0].dtype)
            return self._native_dtypes.get(id(args[0]), args[0].dtype)
        if self.has_switched:
            with torch._C._DisableAutocast(), save_half_sources():
                return self._execute_in_float32(kind, func, args, kwargs)
        if not self._has_reached_parameter or kind in (_Kind.VIEW, _Kind.FACTORY):
            return func(*args, **kwargs)
        return self._execute_head(kind, func, args, kwargs)

    def _execute_head(
        self, kind: _Kind, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if func not in RULES:
            if kind is _Kind.CAST and func(*args, **kwargs) is args[0]:
                return args[0]
            self.is_exact = False
            self.switch()
            return self.execute(func, args, kwargs)
        result = func(*args, **kwargs)
        self._head_dtype = result.dtype
        self.switch()
        return self.upcast(result)

    def _execute_in_float32(
        self, kind: _Kind, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if kind is _Kind.VIEW:
            return func(*_map_operands(self._get_shadow, args), **kwargs)
        if kind in (_Kind.FACTORY, _Kind.LOOKUP):
            args, kwargs = _map_operands(self._get_shadow, (args, kwargs))
            return self._upcast_argument(func(*args, **kwargs))
        if kind is _Kind.CAST:
            return self._cast(func, args, kwargs)
        target = kwargs.get("out")
        if target is None and (kind is _Kind.IN_PLACE or kwargs.get("inplace")):
            target = args[0] if args else next(iter(kwargs.values()))
        if isinstance(target, Tensor) and target.dtype in HALF_DTYPES:
            result = self._write_in_place(target, func, args, kwargs)
        else:
            args, kwargs = _map_operands(self._upcast_argument, (args, kwargs))
            # The backends that a model forces may have no float32 kernel.
            needs_backends = (
                func is F.scaled_dot_product_attention
                and not torch.backends.cuda.math_sdp_enabled()
            )
            with sdpa_kernel(_FLOAT32_ATTENTION) if needs_backends else nullcontext():
                result = func(*args, **kwargs)
        if self.is_exact and kind is not _Kind.COPY:
            results = tensors_in([result, target])
            self.is_exact = not any(tensor.is_floating_point() for tensor in results)
        return result

    def _cast(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_exact:  # natively, only a cast to another half-precision dtype would round
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and result.dtype in HALF_DTYPES:
                self.is_exact = result.dtype == self._head_dtype
        args, kwargs = _map_operands(self._upcast_argument, (args, kwargs))
        if func in (Tensor.half, Tensor.bfloat16):
            return args[0].float()
        return func(*args, **kwargs)

    def _write_in_place(
        self, target: Tensor, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Write to the float32 shadow of a half-precision `target`, and then to `target` itself."""
        base = target if target._base is None else target._base
        shadow = self._get_shadow(base)
        shadow = base.float() if shadow is base else shadow
        # A base with gaps has other strides than its copy, so its views cannot be mapped.
        is_mappable = shadow.stride() == base.stride()
        if is_mappable:
            self._shadows[id(base)] = base, base._version, shadow
        written = self._get_shadow(target) if is_mappable else target.float()
        args, kwargs = _map_operands(
            lambda value: written if value is target else self._upcast_argument(value),
            (args, kwargs),
        )
        result = func(*args, **kwargs)
        target.copy_(written)
        if is_mappable:
            self._shadows[id(base)] = base, base._version, shadow
        return result

    def _get_shadow(self, value: Any) -> Any:
        """The float32 shadow of a tensor that has a current one, and otherwise `value`."""
        if not self._shadows or not isinstance(value, Tensor):
            return value
        base = value if value._base is None else value._base
        _, version, shadow = self._shadows.get(id(base), (None, 0, None))
        if shadow is None or version != base._version:
            return value
        offset = value.storage_offset() - base.storage_offset()
        return shadow if value is base else shadow.as_strided(value.shape, value.stride(), offset)

    def _upcast_argument(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float32 if value in HALF_DTYPES else value
        return self.upcast(value) if isinstance(value, Tensor) else value

    def upcast(self, tensor: Tensor) -> Tensor:
        """`tensor` as an operation after the switch receives it."""
        if tensor.dtype not in HALF_DTYPES:
            return tensor
        # Apart from inference mode, forward mode is off only within an autograd.Function.
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            self.has_opaque_use = True
        shadow = self._get_shadow(tensor)
        return upcast_transiently(tensor) if shadow is tensor else shadow
