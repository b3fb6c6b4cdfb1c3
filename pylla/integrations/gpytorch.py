"""A network's empirical neural tangent kernel as a GPyTorch covariance function."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.memory import check_fits
from ..linearize import Linearizer, Packed
from ..linearize.adapters import linearized
from ..linearize.factors import packed
from ..linearize.model.weights import uncompiled


class NTKKernel(Kernel):
    """k(x, x′) = J(x) J(x′)ᵀ, in the network's parameters that require gradients.

    It is differentiable in the inputs, and has no hyperparameter: put it in a `ScaleKernel`. A
    network with C outputs gives [N₁·C, N₂·C], interleaved as `MultitaskKernel`'s is.

    Args:
        network: It is no submodule, so a GP neither trains, casts, moves nor saves it.
        input_shape: What the network takes for one example, if not the vector that GPyTorch holds.
        kwargs: `Kernel`'s, such as `active_dims`.
    """

    def __init__(
        self, network: nn.Module, input_shape: Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        object.__setattr__(self, "network", uncompiled(network))
        self.input_shape = None if input_shape is None else tuple(input_shape)

    def _rows(self, x: Tensor) -> Tensor:
        shape = self.input_shape or x.shape[-1:]
        if prod(shape) != x.shape[-1]:
            raise ValueError(f"input_shape is {shape}, but the inputs have {x.shape[-1]} features")
        return x.reshape(-1, *shape)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        with linearized(self.network) as linearizer:
            return linearizer.count_outputs(self._rows(x1 if x1.numel() else x2))

    def _sets(self, linearizer: Linearizer, x: Tensor, batch: torch.Size) -> Iterator[Packed]:
        """The Jacobian of each set of rows in `batch`. Those that x broadcasts are taken once."""
        rows, N = self._rows(x), x.shape[-2]
        nbytes = 2 * len(rows) * linearizer.count_outputs(rows) * linearizer.packed_bytes(rows)
        check_fits(nbytes, linearizer.device, f"the factors of {len(rows):,} rows", "pass fewer")
        jacobian = packed.cat(list(linearizer.packed(rows)))
        starts = torch.arange(0, len(rows), N, device="cpu").view(x.shape[:-2]).expand(batch)
        return (jacobian[start : start + N] for start in starts.flatten().tolist())

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any
    ) -> Tensor:
        if last_dim_is_batch:
            raise ValueError("last_dim_is_batch has no meaning here: the network takes whole rows")
        if not torch.is_grad_enabled():
            x1, x2 = x1.detach(), x2.detach()
        same = x1 is x2 or (not x1.requires_grad and not x2.requires_grad and x1.equal(x2))
        if diag and not same:
            pairs = self.forward(x1[..., None, :], x2[..., None, :])
            return pairs.diagonal(0, -2, -1).flatten(-2)
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], self.batch_shape)
        with linearized(self.network) as linearizer:
            C = linearizer.count_outputs(self._rows(x1 if x1.numel() else x2))
        dtype = x1.dtype if x1.is_floating_point() else linearizer.dtype  # tokens have none
        shape = (*batch, x1.shape[-2] * C) + (() if diag else (x2.shape[-2] * C,))
        if not prod(shape):
            return x1.new_zeros(shape, dtype=dtype)
        check_fits(2 * prod(shape) * dtype.itemsize, x1.device, f"a {shape} kernel", "pass fewer")
        with linearized(self.network) as linearizer:
            left = self._sets(linearizer, x1, batch)
            if same:
                grams = [j.self_gram(True, dtype) if diag else j.gram(None, dtype) for j in left]
            else:
                right = self._sets(linearizer, x2, batch)
                grams = [one.gram(other, dtype) for one, other in zip(left, right, strict=True)]
        return (torch.stack(grams) if batch else grams[0]).reshape(shape).to(x1.device)
