"""A network's outputs under many vectors of weights at once."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

from ..._utils import inputs
from ...linearize import Inputs, Linearizer
from ...linearize.model.adapter import call
from ...linearize.model.settings import quiet_vmap
from ...linearize.model.weights import dense_gradients, setting

# A value [S] and its gradient.
Evaluation = tuple[Tensor, Tensor]
# Takes outputs [S, N, T·C].
Head = Callable[[Tensor], Evaluation]


def joined(parts: list[Evaluation]) -> Evaluation:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def linear_outputs(outputs: Tensor, moves: Tensor) -> Tensor:
    """f + Jv [S, N, C] from Jv [N, K, S]. A model's own variances stay as they are."""
    fixed, moves = outputs.shape[1] - moves.shape[1], moves.permute(2, 0, 1)
    return outputs + (F.pad(moves, (0, fixed)) if fixed else moves)


class Batched:
    """Runs small passes together under `torch.vmap`, or in turn if the model does not allow it."""

    def __init__(self, linearizer: Linearizer) -> None:
        self._linearizer, self._vectorise = linearizer, True
        self._dense = dense_gradients(linearizer.module)

    def groups(self, x: Inputs, vectors: Tensor) -> tuple[Tensor, ...]:
        """`vectors` [S, P], in runs whose passes over x fit the budget together."""
        most = max(1, self._linearizer.chunk_rows(x, 1) // inputs.count(x))
        return vectors.tensor_split(-(len(vectors) // -most))

    def _one(self, x: Inputs, vector: Tensor) -> Tensor:
        with self._linearizer.at(vector), setting(self._dense):
            return call(self._linearizer.model, x)

    def _together(self, x: Inputs, vectors: Tensor) -> Tensor:
        # A checkpoint would run its block again later, on the model's own weights.
        with quiet_vmap(), disable_saved_tensors_hooks("not under vmap"):
            return torch.vmap(partial(self._one, x))(vectors)

    def outputs(self, x: Inputs, vectors: Tensor) -> Tensor:
        """[S, N, T·C], for prepared inputs."""
        if self._vectorise and len(vectors) > 1:
            with suppress(RuntimeError):  # a fault of the model's own comes up again below
                return self._together(x, vectors)
            self._vectorise = False
        return torch.stack([self._one(x, vector) for vector in vectors])

    def value_and_grad(self, x: Inputs, vectors: Tensor, head: Head) -> Evaluation:
        """`head`'s value [S] on the outputs, and its gradient in the vectors [S, P]."""

        def pulled(f: Tensor, leaf: Tensor) -> Evaluation:
            value, g = head(f)
            if not f.requires_grad:  # the data may steer these rows past every uncertain weight
                return value, leaf.new_zeros(len(f), vectors.shape[1])
            return value, torch.autograd.grad(f, leaf, g)[0].view(len(f), -1)

        if self._vectorise and len(vectors) > 1:
            with suppress(RuntimeError):
                return pulled(self._together(x, leaf := vectors.detach().requires_grad_()), leaf)
            self._vectorise = False
        parts = []
        for vector in vectors:
            with (
                self._linearizer.at(leaf := vector.detach().requires_grad_()),
                setting(self._dense),
            ):
                parts.append(pulled(call(self._linearizer.model, x)[None], leaf))
        return joined(parts)
