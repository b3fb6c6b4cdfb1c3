"""Refusing a model whose gradients do not tell how its weights move its outputs."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._utils import inputs
from ..data.batches import Batch
from ..linearize import Inputs, Linearizer
from ..linearize.linearizer import UNREACHED
from ..linearize.model.adapter import call
from ..linearize.model.weights import substituted
from ..linearize.tiles import slices
from ..linearize.tracing.probes import tolerance

# The examples that are looked at together.
_ROWS = 8


def _pieces(linearizer: Linearizer, batches: Iterable[Batch]) -> Iterator[Inputs]:
    for x, y in batches:
        for rows in slices(len(y), min(_ROWS, linearizer.chunk_rows(x, 1))):
            yield linearizer.prepare(inputs.take(x, rows))


def _without_gradient(linearizer: Linearizer, f: Tensor) -> list[str]:
    names, parameters = zip(*linearizer.parameters.items(), strict=True)
    if not f.requires_grad:
        return list(names)
    gradients = torch.autograd.grad(f.sum(), parameters, allow_unused=True)
    return [name for name, gradient in zip(names, gradients, strict=True) if gradient is None]


def _matter(linearizer: Linearizer, names: list[str], x: Inputs, f: Tensor) -> bool:
    """Whether other values of these parameters give other outputs than f."""
    generator, values = torch.Generator(linearizer.device).manual_seed(0), {}
    for name in names:
        own = linearizer.parameters[name].detach()
        values[name] = own + torch.empty_like(own).normal_(generator=generator)
    with substituted(linearizer.module, linearizer.parameters, values):
        change = (call(linearizer.model, x) - f).abs().max()
    return not change <= tolerance(f.dtype) * f.abs().max()


def check_reach(linearizer: Linearizer, batches: Iterable[Batch], linearised: bool = False) -> None:
    """Reads `batches` only as far as the first rows whose outputs have a gradient.

    A weight that moves the outputs but gets no gradient would follow its prior alone, and spoil
    the predictions. In a `linearised` model it moves nothing.
    """
    for x in _pieces(linearizer, batches):
        cut = _without_gradient(linearizer, f := call(linearizer.model, x))
        if cut and not linearised and _matter(linearizer, cut, x, f):
            name = next((name for name in cut if _matter(linearizer, [name], x, f)), cut[0])
            raise ValueError(
                f"{name!r} changes the model's output but gets no gradient; does it run under "
                "no_grad, or is it detached? To keep it fixed, set its requires_grad to False"
            )
        if len(cut) < len(linearizer.parameters):
            return
    raise ValueError(UNREACHED)
