"""The block comes from tensor cores. Its gradients are cuBLAS products of unfolded patches."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from .._chunks import split_examples
from .._convolution import Convolution
from .._op import allocate_like
from .._triton_blocks import Epilogue, compute_blocks
from .._triton_depthwise import form_depthwise_block, is_depthwise
from .._triton_operands import as_operand, get_patches, unify_dtypes, view_gradients
from .._triton_patches import fold_patches, unfold_patches


def _group_rows(x: Tensor, convolution: Convolution) -> Tensor:
    """x [N, C, O, ...] as [N, groups, C·O / groups, the rest]."""
    return convolution.grouped(x.flatten(3), 2).transpose(1, 2).flatten(2, 3)


def _multiply_into(out: Tensor, rows: Tensor, columns: Tensor, convolution: Convolution) -> None:
    """Fill a contiguous out [N, C, O, ...] with a product whose rows are `_group_rows`."""
    result = convolution.grouped(out.flatten(3), 2).transpose(1, 2)
    if convolution.groups == 1:
        torch.matmul(rows, columns, out=result.flatten(2, 3))
    else:
        result.copy_((rows @ columns).view(result.shape))


def _is_fused(a: Tensor, convolution: Convolution) -> bool:
    """Whether the block kernel applies. Float64 products are faster in cuBLAS."""
    return a.dtype != torch.float64 and not is_depthwise(a, convolution)


def count_scratch_entries(a: Tensor, g: Tensor, convolution: Convolution) -> int:
    """The scratch memory that one example takes in `reduce_blocks`, less its partial sums."""
    is_unfolded = max(convolution.kernel_size) > 1 and not is_depthwise(a, convolution)
    patch_count = convolution.groups * prod(g.shape[3:]) * is_unfolded
    row_count = 0 if _is_fused(a, convolution) else prod(g.shape[1:3])
    return (patch_count + row_count) * convolution.inputs(a)


def reduce_blocks(
    a: Tensor,
    g: Tensor,
    convolution: Convolution,
    epilogue: Epilogue,
    out: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """`compute_blocks` for a chunk of a convolution's non-empty factors."""
    if _is_fused(a, convolution):
        a, g = unify_dtypes(a, g)
        gradients, patches = view_gradients(g, convolution.groups), get_patches(a, convolution)
        return compute_blocks(as_operand(gradients), as_operand(patches), epilogue, out, weights)
    block = allocate_like(g, *g.shape[:3], convolution.inputs(a)) if out is None else out
    if is_depthwise(a, convolution):
        form_depthwise_block(a, g, convolution, block)
    else:
        patches = get_patches(a, convolution)[:, 0, ..., : prod(g.shape[3:])]
        _multiply_into(block, _group_rows(g, convolution), patches.mT, convolution)
    if epilogue != "store":
        block.square_()
    return block if weights is None else block.mul_(weights)


def form_block(a: Tensor, g: Tensor, *args: Any) -> None:
    convolution, out = Convolution(*args[:-1]), args[-1]
    if not (a.numel() and g.numel()):
        out.zero_()
        return
    for chunk in split_examples(count_scratch_entries(a, g, convolution), a, g, out):
        reduce_blocks(chunk[0], chunk[1], convolution, "store", chunk[2])


def form_block_grad_g(grad: Tensor, a: Tensor, g: Tensor, *args: Any) -> None:
    convolution, out = Convolution(*args[:-1]), args[-1]
    groups, I, T = convolution.groups, convolution.inputs(a), prod(g.shape[3:])
    for grad_chunk, a_chunk, out_chunk in split_examples(groups * I * T, grad, a, out):
        patches = out.new_empty(len(a_chunk), groups, I, T)
        unfold_patches(a_chunk, convolution, patches.flatten(1, 2))
        _multiply_into(out_chunk, _group_rows(grad_chunk, convolution), patches, convolution)


def form_block_grad_a(grad: Tensor, a: Tensor, g: Tensor, *args: Any) -> None:
    convolution, out = Convolution(*args[:-1]), args[-1]
    entry_count = convolution.groups * convolution.inputs(a) * prod(g.shape[3:])
    for grad_chunk, g_chunk, out_chunk in split_examples(entry_count, grad, g, out):
        rows = _group_rows(g_chunk, convolution).to(out.dtype)
        columns = _group_rows(grad_chunk, convolution).mT
        if convolution.is_pointwise:
            torch.matmul(columns, rows, out=convolution.grouped(out_chunk.flatten(2), 1))
        else:
            fold_patches(columns @ rows, convolution, out_chunk)
