"""How a model takes its inputs and gives its outputs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from inspect import Parameter, signature
from math import prod
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._utils import checks, inputs
from ..._utils.inputs import Inputs
from ..._utils.transfer import send_tensor
from .precision import ModelPrecision, PrecisionPolicy, Switch
from .upcaster import Upcaster
from .upcasts import upcast

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Convention(NamedTuple):
    """What a model's outputs and a batch's entries mean, and in which precision it runs.

    Attributes:
        paired: Whether the model gives means and variances, of which the means are uncertain.
        class_axis: The axis of C, if the outputs have positions too; "all" for every axis.
        target_key: Where a batch that is a mapping holds its targets.
        model_precision: That of the passes from the first uncertain parameter on.
        is_last_layer: Whether the means must be the model's own outputs in either precision.
    """

    paired: bool = False
    class_axis: int | Literal["all"] | None = None
    target_key: str = "labels"
    model_precision: ModelPrecision = "float32"
    is_last_layer: bool = False


FLATTENED = Convention(class_axis="all")


class Interface:
    """Calls a model as it expects to be, and gives its outputs as [N, *positions, C].

    A paired model's means and variances are joined along C. Half-precision outputs are upcast.
    """

    def __init__(
        self, module: nn.Module, convention: Convention, precision: PrecisionPolicy
    ) -> None:
        self.module, self.convention, self.precision = module, convention, precision
        self._shifts: bool | None = None

    @cached_property
    def _parameters(self) -> list[Parameter]:
        forward = self.module.forward
        if isinstance(self.module, torch.jit.ScriptModule):
            arguments = forward.schema.arguments[1:]  # type: ignore[attr-defined]
            return [Parameter(each.name, Parameter.POSITIONAL_OR_KEYWORD) for each in arguments]
        return list(signature(forward).parameters.values())

    def _keywords(self, x: Mapping[str, Any]) -> dict[str, Any] | None:
        """The mapping as keyword arguments, or None if the model takes it whole."""
        key, parameters = self.convention.target_key, self._parameters
        named = {p.name for p in parameters if p.kind != p.VAR_POSITIONAL} & x.keys()
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        first = parameters[0] if parameters else None
        # transformers names a model's main input, and peft's wrappers pass that on.
        main = getattr(self.module, "main_input_name", None)
        wrapper = takes_any and first is not None and first.kind == first.VAR_POSITIONAL
        spread = (
            len(named - {key}) > 1
            or (main in x and (main in named or wrapper))
            or (first is not None and first.kind not in (*_POSITIONAL, first.VAR_POSITIONAL))
            # A first parameter that names a tensor, and has a default or says that it is one.
            or (
                first is not None
                and isinstance(x.get(first.name), Tensor)
                and (first.default is None or first.annotation in (Tensor, "torch.Tensor"))
            )
        )
        if not spread:
            return None
        keywords = {name: value for name, value in x.items() if takes_any or name in named}
        # Given targets, a model computes a loss; only a decoder's inputs need to be made of them.
        keywords.pop(key, None)
        if key in x and self._lacks_decoder_inputs(x):
            keywords["labels"] = x[key]
        return keywords

    @cached_property
    def _generates(self) -> str | None:
        """Whether it is a "causal" or a "seq2seq" model of transformers."""
        if not getattr(self.module, "can_generate", bool)():
            return None
        return "seq2seq" if self.module.config.is_encoder_decoder else "causal"  # type: ignore[union-attr]

    def _lacks_decoder_inputs(self, x: Inputs) -> bool:
        given = isinstance(x, Mapping) and any(str(key).startswith("decoder_input") for key in x)
        return self._generates == "seq2seq" and not given

    def _arguments(self, x: Inputs) -> tuple[Sequence[Any], dict[str, Any]]:
        if isinstance(x, Tensor):
            return (x,), {}
        if isinstance(x, Mapping):
            keywords = self._keywords(x)
            return ((x,), {}) if keywords is None else ((), keywords)
        names = [p.name for p in self._parameters if p.kind in _POSITIONAL]
        if getattr(self.module, "main_input_name", None) == "input_ids" and len(x) == 2:
            return x[:1], {"attention_mask": x[1]}  # GPT-2 takes its cache before that
        spread = len(names) > 1 or any(p.kind == p.VAR_POSITIONAL for p in self._parameters)
        return x if spread else (x,), {}

    def raw(self, x: Inputs, **more: Any) -> Any:
        """What the model returns."""
        args, keywords = self._arguments(x)
        try:
            return self.module(*args, **keywords | more)
        except Exception as error:
            given = [*(type(value).__name__ for value in args), *(f"{key}=" for key in keywords)]
            error.add_note(
                f"pylla called the model on {inputs.count(x)} rows: ({', '.join(given)})"
            )
            if self.precision.half_dtypes and not self.precision.is_native:
                error.add_note(
                    "From the first uncertain parameter on, pylla upcasts half precision to "
                    'float32. If an operation has no float32 form, pass model_precision="native"'
                )
            raise

    def parts(self, x: Inputs) -> list[Tensor]:
        """The outputs [N, *positions, C]; of a paired model, perhaps means and variances apart."""
        outputs, paired = self.raw(x), self.convention.paired
        if not isinstance(outputs, Tensor):
            if isinstance(outputs, Mapping) and ("logits" in outputs or len(outputs) == 1):
                outputs = outputs.get("logits", next(iter(outputs.values())))
            elif (
                isinstance(outputs, tuple)
                and hasattr(self.module, "main_input_name")
                and not paired
            ):
                outputs = next(part for part in outputs if part.ndim)  # past a loss
            outputs = getattr(outputs, "logits", outputs)
        N = inputs.count(x)
        if paired and isinstance(outputs, tuple | list) and len(outputs) == 2:
            if self.convention.class_axis is None:
                return [part.reshape(N, -1) for part in outputs]
            return [self._arranged(part, N) for part in outputs]
        outputs = self._arranged(outputs, N)
        if paired and outputs.shape[-1] % 2:
            raise ValueError("the model must return (mean, variance), or both as one [N, 2K]")
        return [outputs]

    def compute_outputs(self, x: Inputs) -> Tensor:
        """The outputs under the caller's modes and precision settings."""
        first, *rest = self.parts(x)
        return torch.cat([first, rest[0].expand_as(first)], -1) if rest else first

    def __call__(self, x: Inputs, switch: Switch | None = None) -> Tensor:
        def run_model(x: Inputs, upcaster: Upcaster | None) -> Tensor:
            with upcaster or nullcontext():
                outputs = self.compute_outputs(x)
            return (upcaster.upcast if upcaster else upcast)(outputs)

        return self.precision.run_pass(run_model, x, switch or self.precision.default_switch)

    def correct_means(self, outputs: Tensor, x: Inputs, switch: Switch) -> Tensor:
        """The `outputs` [N, T·C] of a pass with `switch`, with the means as their values."""
        if not self.precision.changes_means(switch):
            return outputs
        with torch.no_grad():
            means = call(partial(self, switch=self.precision.mean_switch), x)
        inputs.check_finite(means, "the model's outputs")
        return means + (outputs - outputs.detach())

    def _arranged(self, outputs: Any, N: int) -> Tensor:
        axis = self.convention.class_axis
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            kind = outputs.dtype if isinstance(outputs, Tensor) else type(outputs).__name__
            raise TypeError(
                f"the model must return one floating-point tensor, or `.logits`, got {kind}"
            )
        shape = outputs.shape
        if N == 1 and len(shape) < 2:  # the model squeezed its only row
            return outputs.reshape(1, -1)
        if shape[:1] != (N,):
            raise ValueError(
                f"the model must return [{N}, C] or [{N}] for {N} examples, got {list(shape)}"
            )
        if axis == "all" or len(shape) == 1:
            return outputs.reshape(N, -1)
        if axis is None and len(shape) > 2:
            raise ValueError(
                f"the model returns {list(shape)}, not [{N}, C] or [{N}]; say which axis is C "
                "with class_axis"
            )
        if axis is not None and not 0 < abs(axis) < len(shape):
            raise ValueError(f"class_axis is {axis}, but the model returns {list(shape)}")
        return outputs if len(shape) == 2 else outputs.movedim(axis or -1, -1)

    def targets(self, x: Inputs, y: Tensor, positions: tuple[int, ...], ignored: int) -> Tensor:
        """Targets with a row for each position of each example, as the outputs have."""
        if not positions:
            return y
        N, axis = len(y), self.convention.class_axis
        if y.ndim == len(positions) + 2 and isinstance(axis, int):
            y = y.movedim(axis, -1)
        if y.shape[1 : 1 + len(positions)] != positions or y.ndim > len(positions) + 2:
            raise ValueError(
                f"the outputs have positions {list(positions)}, so targets must be "
                f"{[N, *positions]} or have the outputs' shape, got {list(y.shape)}"
            )
        labelled = isinstance(x, Mapping) and self.convention.target_key in x
        if self._lacks_decoder_inputs(x) and not labelled:
            raise ValueError(
                "an encoder-decoder needs decoder_input_ids, or its targets in the batch's mapping"
            )
        if self._generates == "causal" and y.ndim == 2:
            y = self._next_tokens(x, y, ignored, labelled)
        return y.reshape(N * prod(positions), *y.shape[1 + len(positions) :])

    def _next_tokens(self, x: Inputs, y: Tensor, ignored: int, labelled: bool) -> Tensor:
        """A causal model's targets. Those within a mapping are shifted if the model shifts them."""
        ids = x.get("input_ids") if isinstance(x, Mapping) else inputs.tensors(x)[0]
        if not labelled:
            if ids is not None and ids.shape == y.shape:
                labels = send_tensor(y, ids.device)
                checks.require(
                    ~((labels == ids) | (labels == ignored)).all(),
                    "a causal model's targets are its own inputs: shift them, or put them in the "
                    "batch's mapping, where they are read as the model reads its labels",
                )
            return y
        if self._shifts is None:
            device = next(self.module.parameters()).device
            row = inputs.apply(lambda tensor: tensor.to(device), inputs.take(x, slice(1)))
            labels = torch.arange(y.shape[1], device=device)[None] % 2
            with torch.no_grad():
                loss = self.precision.run_pass(
                    lambda row, _: self.raw(row, labels=labels)[0], row, Switch.NEVER
                )
                f = self(row, Switch.NEVER)[0]
            pairs = (f[:-1], labels[0, 1:]), (f, labels[0])
            shifted, aligned = ((F.cross_entropy(*pair) - loss).abs() for pair in pairs)
            self._shifts = not aligned < shifted
        return F.pad(y[:, 1:], (0, 1), value=ignored) if self._shifts else y

    def restore(self, rows: Tensor, positions: tuple[int, ...], at: int = 0) -> Tensor:
        """From [..., N·T, C], with the rows on axis `at`, to the model's own layout."""
        axis = self.convention.class_axis
        if not positions or not isinstance(axis, int):
            return rows
        return rows.unflatten(at, (-1, *positions)).movedim(-1, axis + at * (axis > 0))


def call(model: Callable[[Inputs], Tensor], x: Inputs) -> Tensor:
    """An `Interface`'s outputs as [N, T·C]. It gets a copy of x, which it may change in place."""
    return model(inputs.apply(torch.clone, x)).flatten(1)
