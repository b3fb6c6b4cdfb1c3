"""Curvature backends for the unmodified laplace-torch 0.5.1.

They derive from its default backends, which `FunctionalLaplace` insists on, and leave to those what
pylla has no form for: a user's own likelihood class, options for Curvlinops, and its Kronecker
factors of outputs that have positions.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from laplace.curvature import CurvlinopsEF, CurvlinopsGGN, CurvlinopsInterface
from laplace.utils import Kron
from torch import Tensor, nn

from ..._utils import inputs
from ..._utils.arguments import check_count, check_float64_support
from ..._utils.cotangents import rows_of
from ...curvature import Full
from ...curvature.base import Passes
from ...data.batches import Batch
from ...data.observations import Root, observe, without_ignored
from ...likelihoods import Likelihood
from ...linearize import Along, Convention, Inputs, Jacobian, Linearizer
from ...linearize.adapters import allocate, dense_jacobian, linearized
from ...linearize.factors.jacobian import cat
from ...linearize.model.weights import evaluating, uncompiled
from . import factors
from .translate import likelihood_of

T = TypeVar("T")


def _has_positions(y: Tensor) -> bool:
    return y.ndim > 1 + y.is_floating_point()


@torch.inference_mode(False)
def _affine_end(model: nn.Module, head: nn.Linear, x: Inputs) -> tuple[Tensor, Tensor] | None:
    """The outputs and features, if the outputs are the head's affine map of features [N, I] that
    do not depend on it."""
    own = [parameter for parameter in (head.weight, head.bias) if parameter is not None]
    if list(map(id, head.parameters())) != list(map(id, own)):
        return None
    seen: list[Tensor] = []
    with (
        evaluating(model, own),
        head.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments)),
    ):
        f = model(inputs.apply(lambda tensor: tensor.detach().clone(), x))
    if len(seen) != 1 or seen[0].requires_grad or not isinstance(f, Tensor) or f.ndim != 2:
        return None
    with torch.no_grad():
        return (f.detach(), seen[0]) if f.equal(F.linear(seen[0], *own)) else None


class _Backend(CurvlinopsInterface):
    # How many times the loss enters the curvature.
    _degree: int

    def _root(self, likelihood: Likelihood) -> Root:
        raise NotImplementedError

    def _linearized(self) -> AbstractContextManager[Linearizer]:
        model, names = self.model, None
        if self.last_layer:
            # laplace-torch counts all of a last layer's parameters, frozen ones too.
            head, model = model.last_layer, uncompiled(model.model)
            known = {id(parameter): name for name, parameter in model.named_parameters()}
            names = [known[id(parameter)] for parameter in head.parameters()]
        paired = self.likelihood.name == "heteroscedastic_gaussian"
        convention = Convention(paired, -1, self.dict_key_y, is_last_layer=self.last_layer)
        return linearized(model, names, self.subnetwork_indices, convention)

    def _dense(self, x: Inputs, along: Along | None, backprop: bool) -> tuple[Tensor, Tensor]:
        """The Jacobian of the outputs, or `along` them, and the outputs."""
        with self._linearized() as linearizer:
            positions = linearizer.footprint(x).positions
            if along and positions:
                raise ValueError(f"this needs outputs [N, C], but they have positions {positions}")
            if linearizer.paired and along:  # cut off the variances, which are not linearised
                whole = along.cotangents
                along = along._replace(
                    cotangents=lambda f, rows: rows_of(whole(f, rows)).chunk(2, 2)[0]
                )
            if backprop:
                jacobian = cat(list(linearizer.jacobians(x, along, formed=False)))
                Js, f = jacobian.dense(), jacobian.outputs
            else:
                Js, f = dense_jacobian(linearizer, x, along)
            if linearizer.paired and along is None:
                Js = F.pad(Js, (0, 0, 0, Js.shape[1]))
            shape, dtype = (-1, *positions), self.params[0].dtype
            return Js.unflatten(0, shape).to(dtype), f.unflatten(0, shape).to(dtype)

    def jacobians(self, x: Inputs, enable_backprop: bool = False) -> tuple[Tensor, Tensor]:
        """The Jacobian [N, *positions, C, P] and the outputs [N, *positions, C]."""
        return self._dense(x, None, enable_backprop)

    def last_layer_jacobians(
        self, x: Inputs, enable_backprop: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The same in the last layer: in closed form, if the model ends in its one use of it."""
        head = self.model.last_layer
        if enable_backprop or (found := _affine_end(self.model, head, x)) is None:
            return self.jacobians(x, enable_backprop)
        f, features = found
        (N, C), size = f.shape, head.weight.numel()
        Js = allocate((N, C, size + C * (head.bias is not None)), f.dtype, f.device).zero_()
        Js[..., :size].unflatten(2, head.weight.shape).diagonal(0, 1, 2).copy_(features[..., None])
        Js[..., size:].diagonal(0, 1, 2).fill_(1)
        return Js, f

    def selected_output_jacobians(
        self, x: Inputs, outputs: Tensor, enable_backprop: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The Jacobian [N, S, P] of each example's `outputs`, [N] or [N, S], and all outputs."""
        if outputs.ndim not in (1, 2) or len(outputs) != inputs.count(x):
            raise ValueError(
                f"outputs must be [N] or [N, S] for {inputs.count(x)} inputs, "
                f"got {list(outputs.shape)}"
            )
        chosen = outputs.reshape(len(outputs), -1).long()

        def one_hot(f: Tensor, rows: slice) -> Tensor:
            if len(outside := chosen[(chosen < 0) | (chosen >= f.shape[1])]):
                raise ValueError(f"output {outside[0]} is outside the model's {f.shape[1]}")
            return F.one_hot(chosen[rows].to(f.device), f.shape[1])

        return self._dense(x, Along(one_hot, chosen.shape[1]), enable_backprop)

    def _translated(self, y: Tensor) -> Likelihood | None:
        """pylla's form of the likelihood, if it has one and some label is not ignored."""
        likelihood = likelihood_of(self.likelihood)
        mask = None if likelihood is None else likelihood.observed(y)
        return likelihood if mask is None or mask.any() else None

    def _reduce(
        self, total: Callable[[Passes, Linearizer], T], likelihood: Likelihood, x: Inputs, y: Tensor
    ) -> tuple[Tensor, T]:
        """A batch's loss, and the `total` of its Jacobians along the curvature's root."""
        check_float64_support(self.params[0].device, type(self).__name__)
        batches, root = [Batch(inputs.apply(Tensor.detach, x), y.detach())], self._root(likelihood)
        losses: list[Tensor] = []
        with self._linearized() as linearizer:

            def passes(
                width: int = 0, formed: bool = True, heads: bool = False
            ) -> Iterator[Jacobian]:
                losses.clear()
                chunks = observe(linearizer, likelihood, batches, width, root, formed=formed)
                for chunk, y in chunks:
                    f = chunk.outputs
                    losses.append(self.likelihood.loss(f, y.to(f) if y.ndim == 2 else y))
                    yield chunk

            curvature = total(passes, linearizer)
        return self.factor * reduce(torch.add, losses), curvature

    def diag(self, x: Inputs, y: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The batch's loss, and its curvature's diagonal [P] at unit noise."""
        if (likelihood := self._translated(y)) is None:
            return super().diag(x, y, **kwargs)
        loss, diagonal = self._reduce(factors.diagonal, likelihood, x, y)
        return loss, diagonal.to(self.params[0])

    def full(self, x: Inputs, y: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The batch's loss, and its curvature [P, P] at unit noise."""
        if (likelihood := self._translated(y)) is None:
            return super().full(x, y, **kwargs)
        loss, curvature = self._reduce(partial(Full.fit, earlier=None), likelihood, x, y)
        H, dtype = curvature.matrix, self.params[0].dtype
        return loss, H if H.dtype == dtype else allocate(H.shape, dtype, H.device).copy_(H)

    def kron(self, x: Inputs, y: Tensor, N: int, **kwargs: Any) -> tuple[Tensor, Kron]:
        """The batch's loss, and its share of the Kronecker factors of N rows, at unit noise."""
        if (likelihood := self._translated(y)) is None or kwargs or _has_positions(y):
            return super().kron(x, y, N, **kwargs)
        share = len(without_ignored(likelihood, Batch(x, y)).y) / N
        # The default backend halves a squared error's curvature by scaling both factors. Their
        # product does not show that, but damping does.
        tilt = 2 ** (self._degree / 2) if likelihood.is_gaussian else 1
        total = partial(factors.kronecker, share=share, tilt=tilt)
        loss, blocks = self._reduce(total, likelihood, x, y)
        return loss, Kron([[factor.to(self.params[0]) for factor in block] for block in blocks])


class PyllaGGN(_Backend, CurvlinopsGGN):
    """The generalised Gauss-Newton matrix, for `laplace.Laplace(..., backend=PyllaGGN)`.

    Args:
        stochastic: Estimate it as the Monte Carlo Fisher, from `num_samples` draws for each
            example, which `seed` decides. These three go in `backend_kwargs`.
    """

    _degree = 1

    def __init__(self, *args: Any, num_samples: int = 1, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_samples = check_count("num_samples", num_samples)
        self._seeds = torch.Generator().manual_seed(seed)

    def _root(self, likelihood: Likelihood) -> Root:
        if not self.stochastic:
            return Root.of(likelihood)
        seed = int(torch.randint(1 << 62, (), generator=self._seeds, device="cpu"))
        count = self.num_samples
        generator = torch.Generator(self.params[0].device).manual_seed(seed)
        rows = partial(likelihood.sampled_root, count=count, generator=generator)
        return Root(rows, lambda _: count)


class PyllaEF(_Backend, CurvlinopsEF):
    """The empirical Fisher, for `laplace.Laplace(..., backend=PyllaEF)`."""

    _degree = 2

    def _root(self, likelihood: Likelihood) -> Root:
        return Root(likelihood.gradient, lambda _: 1)

    def gradients(self, x: Inputs, y: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's gradient [N, P] of `lossfunc`, and its sum over the batch."""
        if _has_positions(y):
            return super().gradients(x, y)

        def cotangents(f: Tensor, rows: slice) -> Tensor:
            f = f.detach().requires_grad_()
            return torch.autograd.grad(self.likelihood.loss(f, y[rows]), f)[0][:, None]

        Gs, f = self._dense(x, Along(cotangents, 1), False)
        return Gs[:, 0], self.likelihood.loss(f, y)
