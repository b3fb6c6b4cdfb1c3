"""A subset of single weights, and the restriction of a Jacobian to it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..model.upcasts import upcast
from .jacobian import Jacobian


class Subnetwork:
    """Single weights, by their indices in the vector of `parameters`, as one block."""

    def __init__(self, parameters: Mapping[str, Tensor], indices: Tensor) -> None:
        indices, total = torch.as_tensor(indices), sum(p.numel() for p in parameters.values())
        if indices.ndim != 1 or not len(indices) or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                "subnetwork_indices must be a vector of integers, not empty, "
                f"got {indices.dtype} {list(indices.shape)}"
            )
        if indices.min() < 0 or indices.max() >= total or len(indices.unique()) < len(indices):
            raise ValueError(f"subnetwork_indices must be distinct and lie in [0, {total})")
        self.indices = indices.to(next(iter(parameters.values())).device, torch.long, copy=True)
        ordered, order = self.indices.sort()
        self._places, self.sizes = order.argsort(), {"subnetwork": len(indices)}
        self.local: dict[str, Tensor] = {}  # each touched parameter's own indices
        start = 0
        for name, parameter in parameters.items():
            end = start + parameter.numel()
            if len(inside := ordered[(ordered >= start) & (ordered < end)]):
                self.local[name] = inside - start
            start = end

    def restrict(self, jacobian: Jacobian) -> Jacobian:
        zeros = jacobian.outputs.new_zeros(*jacobian.shape[:2], 1)
        parts = [
            sum((t.columns(index) for t in jacobian.blocks[name]), zeros.expand(-1, -1, len(index)))
            for name, index in self.local.items()
        ]
        dense = torch.cat(parts, 2)[:, :, self._places]
        return Jacobian.from_dense(jacobian.outputs, dense, self.sizes)

    def gather(self, values: Mapping[str, Tensor]) -> Tensor:
        parts = [values[name].flatten()[index] for name, index in self.local.items()]
        return torch.cat(parts)[self._places]

    def scatter(self, values: Mapping[str, Tensor], vector: Tensor) -> dict[str, Tensor]:
        """`values` with the subnetwork's weights replaced by `vector`."""
        parts = vector[self._places.argsort()].split([len(i) for i in self.local.values()])
        return {
            name: upcast(values[name]).flatten().index_put((index,), part).view(values[name].shape)
            for (name, index), part in zip(self.local.items(), parts, strict=True)
        }
