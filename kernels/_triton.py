"""How the Triton kernels are declared and launched, and the product of two tiles."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from inspect import get_annotations
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Several waves on the 132 multiprocessors of an H100. Fixed, so that sums have one order.
TARGET_PROGRAM_COUNT = 2048
# The length of one step along a product's reduction.
DEPTH = tl.constexpr(32)
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Index tables that a captured CUDA graph reads, by id.
_captured_tables: dict[int, Tensor] = {}


class Tiling(NamedTuple):
    rows: int
    columns: int
    warp_count: int
    stage_count: int = 3
    # Without a limit, ptxas spills a few registers to fit one more block on a multiprocessor.
    register_limit: int = 255

    def count_tiles(self, row_count: int, column_count: int) -> int:
        return count_tiles(row_count, self.rows) * count_tiles(column_count, self.columns)

    def get_options(self) -> dict[str, int]:
        return dict(
            zip(("ROWS", "COLUMNS", "num_warps", "num_stages", "maxnreg"), self, strict=True)
        )


def define_kernel(*unaligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, without specialisation on the arguments that follow the batch size.

    Triton compiles a variant for each integer that is 1 or a multiple of 16, and for each pointer
    that is aligned. Integers with a type annotation are exempt, as are the `unaligned` pointers.
    """

    def decorate(function: Callable[..., None]) -> Any:
        annotations = get_annotations(function).items()
        sizes = [name for name, kind in annotations if kind is tl.int32 or kind is tl.int64]
        return triton.jit(function, do_not_specialize=[*sizes, *unaligned])

    return decorate


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument, unless the grid is empty."""
    if all(grid):
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, enable_fp_fusion=True, **options)


def count_tiles(length: int, tile: int) -> int:
    """⌈length / tile⌉. On the host, `triton.cdiv` takes microseconds."""
    return -(-length // tile)


def fit_tile(length: int, maximum: int, minimum: int = 16) -> int:
    """The smallest power of two from `minimum` to `maximum` that holds `length`, if any does."""
    return max(minimum, min(maximum, 1 << (length - 1).bit_length()))


@lru_cache(maxsize=1024)
def _upload_table(build: Callable[..., Tensor], device: torch.device, *key: Hashable) -> Tensor:
    with torch.device("cpu"):
        return build(*key).to(device)


def get_table(build: Callable[..., Tensor], device: torch.device, *key: Hashable) -> Tensor:
    """The index table `build(*key)` on `device`. It is cached, since the copy synchronises."""
    table = _upload_table(build, device, *key)
    if table.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured_tables[id(table)] = table
    return table


@triton.jit
def _split_tf32(x):
    """x rounded to TF32's 11 bits, and the remainder, which also carries any NaN."""
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def multiply_tiles(left, right, total):
    """total + left rightᵀ, to the full precision of total's dtype."""
    right = tl.trans(right)
    # The interpreter has no bfloat16 arithmetic.
    if total.dtype == tl.float64 or IS_INTERPRETED:
        left, right = left.to(total.dtype), right.to(total.dtype)
    if left.dtype == tl.float32:
        # Triton's own "tf32x3" spends a third of its instructions on keeping infinities from
        # becoming NaN. Tensor cores truncate their sums, so `total` is added outside them.
        left_high, left_low = _split_tf32(left)
        right_high, right_low = _split_tf32(right)
        product = tl.dot(left_low, right_high, input_precision="tf32")
        product = tl.dot(left_high, right_low, product, input_precision="tf32")
        total += tl.dot(left_high, right_high, product, input_precision="tf32")
    else:
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    return total
