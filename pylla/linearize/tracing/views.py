"""From a term for a view or a function of a parameter to one for the parameter itself."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..factors.terms import Bias, Dense, Outer, Term
from ..model.settings import quiet_vmap


def _margins(parameter: Tensor, view: Tensor) -> list[tuple[int, int]] | None:
    """What lies before and after `view` on each axis, if it is a box within the parameter."""
    if view.stride() != parameter.stride() or not parameter.is_contiguous():
        return None
    offset, margins = int(view.storage_offset() - parameter.storage_offset()), []
    for whole, part, stride in zip(parameter.shape, view.shape, view.stride(), strict=True):
        before, offset = divmod(offset, stride)
        margins.append((before, whole - part - before))
    return margins if all(after >= 0 for _, after in margins) else None


def _padded(tensor: Tensor, margin: tuple[int, int]) -> Tensor:
    return F.pad(tensor, margin) if any(margin) else tensor


def _pulled_back(block: Tensor, parameter: Tensor, function: Tensor) -> Tensor:
    """The chain rule, on each row of a block [N, C, the function's size]."""

    def pull(row: Tensor) -> Tensor:
        options = {"retain_graph": True, "create_graph": block.requires_grad}
        return torch.autograd.grad(function, parameter, row, **options)[0]

    rows = block.reshape(-1, *function.shape).to(function.dtype)
    try:
        with quiet_vmap():
            pulled = torch.func.vmap(pull)(rows)
    except (RuntimeError, NotImplementedError):  # its derivative has no batching rule
        pulled = torch.stack([pull(row) for row in rows])
    return pulled.reshape(*block.shape[:2], -1).to(block.dtype)


def lift(term: Term, parameter: Tensor, view: Tensor) -> Term:
    """A linear layer's terms keep their factors; others are formed."""
    if view is parameter:
        return term
    if view._base is not parameter:
        return Dense(_pulled_back(term.dense(), parameter, view))
    if isinstance(term, Outer):
        for flipped in (False, True):
            if margins := _margins(parameter, view.T if flipped else view):
                transposed = term.transposed != flipped
                outputs, inputs = reversed(margins) if transposed else margins
                g, a = _padded(term.g, outputs), _padded(term.a, inputs)
                return Outer(g, a, transposed=transposed)
    is_bias = isinstance(term, Bias) and not term.channels_first and view.ndim == 1
    if is_bias and (margins := _margins(parameter, view)):
        return replace(term, g=_padded(term.g, margins[0]))
    block, size = term.dense(), parameter.numel()
    if view.numel() == size and view.is_contiguous() and parameter.is_contiguous():
        return Dense(block)
    places = parameter.new_empty_strided(parameter.shape, parameter.stride(), dtype=torch.long)
    places.copy_(torch.arange(size, device=parameter.device).view(parameter.shape))
    offset = view.storage_offset() - parameter.storage_offset()
    index = places.as_strided(view.shape, view.stride(), offset).flatten()
    return Dense(block.new_zeros(*block.shape[:2], size).index_add(2, index, block))
