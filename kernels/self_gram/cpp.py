import torch
from torch import Tensor

from .._cpp import call, native


def self_gram(
    a: Tensor, g: Tensor, layout: list[int], diagonal: bool, dtype: torch.dtype, out: Tensor
) -> None:
    call(native.self_gram, a, g, layout, out)


def self_gram_backward(
    grad: Tensor, a: Tensor, g: Tensor, layout: list[int], grad_a: Tensor, grad_g: Tensor
) -> None:
    call(native.self_gram_backward, grad, a, g, layout, grad_a, grad_g)
