"""Work on chunks of examples, under a bound on scratch memory."""

from collections.abc import Callable, Iterator
from functools import reduce

import torch
from torch import Tensor

# Entries of a chunk's intermediates. On a CPU they stay in the cache, and on a GPU they take far
# longer to process than their kernels take to launch.
_CPU_SCRATCH_SIZE, _GPU_SCRATCH_SIZE = 2**22, 2**26


def get_scratch_size(tensor: Tensor) -> int:
    """The most entries that a chunk's intermediates should have on `tensor`'s device."""
    return _CPU_SCRATCH_SIZE if tensor.is_cpu else _GPU_SCRATCH_SIZE


def split_examples(entries_each: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split the tensors' first axis into chunks. No examples make one empty chunk."""
    size = max(1, get_scratch_size(tensors[0]) // max(1, entries_each))
    if size >= tensors[0].shape[0]:
        return iter([tensors])
    # With a multiple of 8 examples, every chunk has the 16-byte alignment of the first.
    return zip(*(tensor.split(size - size % 8 or size) for tensor in tensors), strict=True)


def concatenate_chunks(term: Callable[..., Tensor], entries_each: int, *tensors: Tensor) -> Tensor:
    """Concatenate term(*chunk) over chunks of the tensors' first axis."""
    return torch.cat([term(*chunk) for chunk in split_examples(entries_each, *tensors)])


def sum_in_chunks(term: Callable[..., Tensor], entries_each: int, *tensors: Tensor) -> Tensor:
    """Σ term(*chunk) over chunks of the tensors' first axis."""
    return reduce(torch.add, (term(*chunk) for chunk in split_examples(entries_each, *tensors)))
