"""Which parts of a model's passes run in its own precision, and which in IEEE float32."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..._utils import inputs
from ..._utils.inputs import Inputs
from ...kernels._op import HALF_DTYPES
from ...kernels._precision import is_float32_reduced, suspend_ieee_float32, use_ieee_float32
from .upcaster import Upcaster
from .upcasts import upcast
from .weights import find_parameter, get_tensors, preserve_cached_tensors, substituted

T = TypeVar("T")

ModelPrecision = Literal["float32", "native"]

_TF32_EPSILON = 2.0**-10


class Switch(Enum):
    """Where a forward pass switches from the model's own precision to IEEE float32."""

    AT_INPUT = auto()
    AT_PARAMETER = auto()  # before the first operation that reads an uncertain parameter
    AFTER_HEAD = auto()  # after that operation
    NEVER = auto()


class _UserSettings(NamedTuple):
    device_type: str
    autocast_dtype: torch.dtype | None
    is_float32_reduced: bool


# Within `use_full_precision`, the settings that it has overridden.
_user_settings: ContextVar[_UserSettings | None] = ContextVar("user_settings", default=None)


def _get_user_settings(device: torch.device) -> _UserSettings:
    settings, device_type = _user_settings.get(), device.type
    if settings is not None and settings.device_type == device_type:
        return settings
    is_available = torch.amp.is_autocast_available(device_type)
    autocasts = is_available and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if autocasts else None
    return _UserSettings(device_type, dtype, is_float32_reduced(device))


def use_full_precision(device: torch.device) -> AbstractContextManager[None]:
    """A context without autocast and TF32. A model's native passes within it get both back."""
    outer = _user_settings.get()
    is_nested = outer is not None and outer.device_type == device.type
    return nullcontext() if is_nested else _override_user_settings(device)


@contextmanager
def _override_user_settings(device: torch.device) -> Iterator[None]:
    settings = _get_user_settings(device)
    token = _user_settings.set(settings)
    try:
        with (
            torch.autocast(device.type, enabled=False)
            if settings.autocast_dtype
            else nullcontext(),
            use_ieee_float32(device),
        ):
            yield
    finally:
        _user_settings.reset(token)


def _copy_inputs(x: Inputs, dtype: torch.dtype) -> Inputs:
    return inputs.apply(lambda t: t.to(dtype if t.is_floating_point() else None, copy=True), x)


class PrecisionPolicy:
    """The precision of one model's passes, given its uncertain `parameters`.

    Args:
        is_last_layer: Whether the predicted means must be the model's own outputs.

    Attributes:
        half_dtypes: Those of the model's tensors, and of the results that traces have seen.
        has_prefix: Whether anything of note can precede the first uncertain parameter.
        is_opaque: Whether half-precision tensors reach code that an `Upcaster` cannot intercept.
            Each pass then runs on temporary float32 copies of all of them.
        has_exact_head: Whether only views and casts have followed the last layer in every trace.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        model_precision: ModelPrecision,
        is_last_layer: bool,
    ) -> None:
        self._model, self._dtypes = model, {name: p.dtype for name, p in parameters.items()}
        self._device = next(iter(parameters.values())).device
        self.is_native, self._is_last_layer = model_precision == "native", is_last_layer
        half_tensors = [tensor for tensor in get_tensors(model) if tensor.dtype in HALF_DTYPES]
        self._stored_dtypes = {tensor.dtype for tensor in half_tensors}
        self.half_dtypes = set(self._stored_dtypes)
        self.half_bytes = sum(tensor.nbytes for tensor in half_tensors)
        self._half_dtype = half_tensors[0].dtype if half_tensors else None
        self._input_dtype: torch.dtype | None = None  # set once the model has rejected another
        self.has_exact_head = True
        uncertain = set(map(id, parameters.values()))
        scripts = (m for m in model.modules() if isinstance(m, torch.jit.ScriptModule))
        scripted = [tensor for script in scripts for tensor in get_tensors(script, recurse=False)]
        hides_parameter = any(id(tensor) in uncertain for tensor in scripted)
        has_frozen = any(id(parameter) not in uncertain for parameter in model.parameters())
        self.has_prefix = (has_frozen or is_last_layer) and not hides_parameter
        # A scripted backbone precedes a last layer, and so runs natively.
        self.is_opaque = (hides_parameter or not is_last_layer) and any(
            tensor.dtype in HALF_DTYPES for tensor in scripted
        )

    @property
    def default_switch(self) -> Switch:
        if self.is_native:
            return Switch.NEVER
        return Switch.AT_PARAMETER if self.has_prefix and not self.is_opaque else Switch.AT_INPUT

    @property
    def mean_switch(self) -> Switch:
        """For the outputs at the model's own weights."""
        return Switch.NEVER if self._is_last_layer else self.default_switch

    @property
    def trace_switch(self) -> Switch:
        """For a pass that gives both means and derivatives.

        A last layer's gradients must not be rounded to half precision, so its result is upcast.
        """
        if self.is_native or not self._is_last_layer:
            return self.default_switch
        if not self._get_half_dtypes():
            return Switch.NEVER
        is_exact = self.has_exact_head and self.default_switch is Switch.AT_PARAMETER
        return Switch.AFTER_HEAD if is_exact else self.default_switch

    def changes_means(self, switch: Switch) -> bool:
        """Whether a pass with this `switch` lacks the half-precision rounding of the means."""
        is_early = switch in (Switch.AT_INPUT, Switch.AT_PARAMETER)
        return is_early and self._is_last_layer and bool(self._get_half_dtypes())

    def update(
        self, switch: Switch, upcaster: Upcaster | None, result_dtypes: set[torch.dtype]
    ) -> bool:
        """Take in what a traced pass revealed, and return whether that pass must be repeated."""
        previous = len(self.half_dtypes), self.has_exact_head, self.is_opaque
        # The model enables autocast itself, or casts to half precision.
        self.half_dtypes |= result_dtypes & HALF_DTYPES
        if upcaster:
            self.is_opaque |= upcaster.has_opaque_use
            if switch is Switch.AFTER_HEAD and upcaster.has_switched:
                self.has_exact_head = upcaster.is_exact
        return previous != (len(self.half_dtypes), self.has_exact_head, self.is_opaque)

    def _get_autocast_dtypes(self) -> set[torch.dtype]:
        dtype = _get_user_settings(self._device).autocast_dtype
        return {dtype} if dtype else set()

    def _get_half_dtypes(self) -> set[torch.dtype]:
        return self.half_dtypes | self._get_autocast_dtypes()

    def get_epsilon(self) -> float:
        """The machine epsilon of the coarsest format in a native part, or 0 without such parts."""
        if self.mean_switch is Switch.AT_INPUT:
            return 0.0
        epsilons = [torch.finfo(dtype).eps for dtype in self._get_half_dtypes()]
        if _get_user_settings(self._device).is_float32_reduced:
            # oneDNN's reduced float32 may be bfloat16.
            is_cuda = self._device.type == "cuda"
            epsilons.append(_TF32_EPSILON if is_cuda else torch.finfo(torch.bfloat16).eps)
        return max(epsilons, default=0.0)

    def get_input_dtypes(self) -> set[torch.dtype]:
        """The half-precision dtypes in which inputs reach the model unchanged."""
        if self.mean_switch is Switch.AT_INPUT:
            return set()
        return self._stored_dtypes | self._get_autocast_dtypes()

    def get_gradient_epsilon(self) -> float:
        """`get_epsilon` for the part that a backward pass goes through."""
        return self.get_epsilon() if self.is_native else 0.0

    def get_gradient_dtypes(self) -> set[torch.dtype]:
        """The half-precision dtypes that a backward pass goes through."""
        return self._get_half_dtypes() if self.is_native else set()

    def configure_backward(self) -> AbstractContextManager[None]:
        """A context for a backward pass through the model."""
        return suspend_ieee_float32() if self.is_native else nullcontext()

    def run_pass(
        self, function: Callable[[Inputs, Upcaster | None], T], x: Inputs, switch: Switch
    ) -> T:
        """Call `function`, which runs the model on `x` under the `Upcaster` that it is given.

        If a model with half-precision tensors raises, it is tried on inputs of its other dtype.
        """
        if switch is Switch.AT_INPUT and not self.half_dtypes:
            return function(x, None)
        run = partial(self._run_configured, function, switch)
        if switch is Switch.AT_INPUT:
            return run(inputs.apply(upcast, x))
        if self._half_dtype is None:
            return run(x)
        dtypes = {t.dtype for t in inputs.tensors(x) if t.is_floating_point()}
        if not dtypes:
            return run(x)
        if self._input_dtype:
            return run(_copy_inputs(x, self._input_dtype))
        dtype = torch.float32 if dtypes == {self._half_dtype} else self._half_dtype
        alternative = _copy_inputs(x, dtype)  # first, since the model may write to x
        try:
            return run(x)
        except (RuntimeError, ValueError) as error:
            try:
                result = run(alternative)
            except (RuntimeError, ValueError):
                # The error to report is the one on inputs in half precision.
                if dtype == self._half_dtype:
                    raise
                raise error from None
        self._input_dtype = dtype
        return result

    def _run_configured(
        self, function: Callable[[Inputs, Upcaster | None], T], switch: Switch, x: Inputs
    ) -> T:
        settings = _get_user_settings(self._device)
        upcasts = bool(self.half_dtypes or settings.autocast_dtype)
        if not upcasts and not settings.is_float32_reduced:
            return function(x, None)
        with ExitStack() as stack:
            native = stack.enter_context(ExitStack())
            if switch is not Switch.AT_INPUT:
                native.enter_context(suspend_ieee_float32())
                if dtype := settings.autocast_dtype:
                    # The cache would keep a copy of each weight, with or without its graph.
                    autocast = torch.autocast(settings.device_type, dtype, cache_enabled=False)
                    stack.enter_context(autocast)
            if switch is Switch.NEVER:
                if self.half_dtypes:
                    stack.enter_context(self._downcast_substitutes())
                return function(x, None)
            if upcasts:
                stack.enter_context(preserve_cached_tensors(self._model))
            if self.is_opaque:
                stack.enter_context(self._upcast_all_tensors())
            dtypes = {id(held): self._dtypes[name] for name, held in self._get_held().items()}
            upcaster = Upcaster(dtypes, native.close, upcasts, switch is Switch.AFTER_HEAD)
            if switch is Switch.AT_INPUT:
                upcaster.switch()
            return function(x, upcaster)

    def _get_held(self) -> dict[str, Tensor]:
        """The uncertain parameters, or the substitutes that the model now holds for them."""
        held = {name: find_parameter(self._model, name) for name in self._dtypes}
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    def _downcast_substitutes(self) -> AbstractContextManager[None]:
        held = {k: p for k, p in self._get_held().items() if p.dtype != self._dtypes[k]}
        return substituted(self._model, held, {k: p.to(self._dtypes[k]) for k, p in held.items()})

    def _upcast_all_tensors(self) -> AbstractContextManager[None]:
        held = {str(id(t)): t for t in get_tensors(self._model) if t.dtype in HALF_DTYPES}
        return substituted(self._model, held, {key: t.float() for key, t in held.items()})

    @contextmanager
    def substitute_leaves(self, parameters: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yield `parameters`, with float32 leaves for those whose gradients would be rounded.

        Within the block, the model holds these leaves.
        """
        leaves = {
            name: parameter.detach().float().requires_grad_()
            for name, parameter in parameters.items()
            if parameter.dtype in HALF_DTYPES and not self.is_native
        }
        with substituted(self._model, parameters, leaves) if leaves else nullcontext():
            yield {**parameters, **leaves}
