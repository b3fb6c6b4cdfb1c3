"""A model as a function of its uncertain weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._utils import checks, inputs
from .._utils.inputs import Inputs
from .._utils.transfer import send_tensor
from ..kernels._op import HALF_DTYPES
from .factors.subnetwork import Subnetwork
from .model import selection, settings
from .model.adapter import Convention, Interface
from .model.precision import PrecisionPolicy, Switch, use_full_precision
from .model.upcasts import upcast
from .model.weights import evaluating, find_parameter, substituted, uncompiled


def _check_usable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(f"{name!r} rewrites its weights as it runs; set its max_norm to None")
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise ValueError("the model was built under inference_mode, so it cannot be differentiated")


class Network:
    """A model, and which of its weights are uncertain. Use it within `active()`.

    Args:
        names: The uncertain parameters; by default, those that require gradients.
        indices: Just these entries of those parameters' vector.

    Attributes:
        parameters: Those with an uncertain weight.
        sizes: The blocks of the weight vector, which has P entries in all.
        dtype: That of outputs, factors and vectors: float32 for half-precision parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str] | None = None,
        indices: Tensor | None = None,
        convention: Convention = Convention(),  # noqa: B008
    ) -> None:
        model = uncompiled(model)
        self.names = list(selection.trainable(model) if names is None else names)
        _check_usable(model)
        self.module, self.paired = model, convention.paired
        everything = dict(model.named_parameters())
        self.parameters: dict[str, Tensor] = {name: everything[name] for name in self.names}
        kinds = {
            (torch.float32 if p.dtype in HALF_DTYPES else p.dtype, p.device)
            for p in self.parameters.values()
        }
        if not kinds:
            raise ValueError("the model has no parameter with requires_grad=True")
        if len(kinds) > 1 or not next(iter(kinds))[0].is_floating_point:
            raise ValueError(f"parameters must be real, of one dtype and on one device: {kinds}")
        self.dtype, self.device = kinds.pop()
        self.sizes = {name: p.numel() for name, p in self.parameters.items()}
        self.subnetwork = None if indices is None else Subnetwork(self.parameters, indices)
        if self.subnetwork:
            self.parameters = {name: everything[name] for name in self.subnetwork.local}
            self.sizes = self.subnetwork.sizes
        self.precision = PrecisionPolicy(
            model, self.parameters, convention.model_precision, convention.is_last_layer
        )
        self.model = Interface(model, convention, self.precision)

    def is_current(self) -> bool:
        """Whether the model still holds these very parameters, and not copies of them."""
        return all(find_parameter(self.module, name) is p for name, p in self.parameters.items())

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put the model in eval mode and gradients on, and restore both afterwards."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            use_full_precision(self.device),
            settings.use_tracing_settings(),
            settings.allow_rnn_backward(self.module, self.device),
            evaluating(self.module, self.parameters.values()),
            checks.deferred(),
        ):
            yield

    def prepare(self, x: Inputs) -> Inputs:
        """x on the model's device, in `dtype`; half precision is kept for a native prefix."""
        if not inputs.count(x):
            raise ValueError("the input has no rows")

        # An additive mask holds −∞.
        masks = [v for k, v in x.items() if "mask" in str(k)] if isinstance(x, Mapping) else []

        kept_dtypes = self.precision.get_input_dtypes()

        def move(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return send_tensor(tensor, self.device)
            dtype = tensor.dtype if tensor.dtype in kept_dtypes else self.dtype
            moved = send_tensor(tensor, self.device, dtype)
            if not any(tensor is mask for mask in masks):
                inputs.check_finite(moved, "the inputs")
            return moved

        return inputs.apply(move, x)

    def mean_outputs(self, x: Inputs) -> Tensor:
        """The uncertain outputs, in a graph that leaves out a variance returned apart."""
        copy = inputs.apply(torch.clone, x)
        return self.precision.run_pass(lambda x, _: self.model.parts(x)[0], copy, Switch.NEVER)

    def _values(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        """The uncertain entries [P] of tensors that are shaped as the parameters."""
        if self.subnetwork:
            return upcast(self.subnetwork.gather(values))
        return upcast(torch.cat([value.flatten() for value in values.values()]))

    def vector(self) -> Tensor:
        """A copy of the uncertain weights, [P]."""
        return self.flatten(self._values())

    @contextmanager
    def at(self, vector: Tensor | None) -> Iterator[None]:
        """Within the block, the model runs on `vector`, or its own weights, as constants."""
        values = self._values()
        if vector is not None and self.subnetwork:
            values = self.subnetwork.scatter(values, vector)
        elif vector is not None:
            parts = zip(values.items(), vector.split(list(self.sizes.values())), strict=True)
            values = {name: part.view(value.shape) for (name, value), part in parts}
        with substituted(self.module, self.parameters, values):
            yield
