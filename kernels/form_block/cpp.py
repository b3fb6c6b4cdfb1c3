from torch import Tensor

from .._cpp import call, native


def form_block(
    a: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    out: Tensor,
) -> None:
    call(native.form_block, a, g, kernel_size, stride, dilation, groups, out)


def form_block_grad_a(
    grad: Tensor,
    a: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    out: Tensor,
) -> None:
    call(native.form_block_grad_a, grad, g, kernel_size, stride, dilation, groups, out)


def form_block_grad_g(
    grad: Tensor,
    a: Tensor,
    g: Tensor,
    kernel_size: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    out: Tensor,
) -> None:
    call(native.form_block_grad_g, grad, a, kernel_size, stride, dilation, groups, out)
