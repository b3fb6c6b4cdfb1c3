"""The geometry of the ops that read a convolution's patches in place.

They take its padded input a [N, channels, *size] and the gradients at its output
g [N, C, O, *positions]. A patch has I = channels / groups × the kernel's size entries.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from torch import Tensor

from ._op import check_floats

SCHEMA = "int[] kernel_size, int[] stride, int[] dilation, int groups"


class Convolution(NamedTuple):
    kernel_size: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @property
    def is_pointwise(self) -> bool:
        """Whether the input's pixels are the patches."""
        return max(*self.kernel_size, *self.stride) == 1

    def inputs(self, a: Tensor) -> int:
        return a.shape[1] // self.groups * prod(self.kernel_size)

    def positions(self, a: Tensor) -> list[int]:
        axes = zip(a.shape[2:], self.kernel_size, self.stride, self.dilation, strict=True)
        return [(size - d * (k - 1) - 1) // s + 1 for size, k, s, d in axes]

    def grouped(self, x: Tensor, dim: int) -> Tensor:
        return x.unflatten(dim, (self.groups, x.shape[dim] // self.groups))

    def weights(self, block: Tensor, a: Tensor) -> Tensor:
        """The view [..., groups, O / groups, channels / groups, *kernel_size] of [..., O, I]."""
        return self.grouped(block, -2).unflatten(-1, (a.shape[1] // self.groups, *self.kernel_size))

    def patches(self, a: Tensor) -> Tensor:
        """The view [N, groups, channels / groups, *kernel_size, *positions] of a."""
        dims = len(self.kernel_size)
        for axis, (k, s, d) in enumerate(zip(*self[:3], strict=True)):
            if k == 1:  # unfold would refuse an empty axis
                a = a[(slice(None),) * (2 + axis) + (slice(None, None, s),)][..., None]
            else:
                a = a.unfold(2 + axis, d * (k - 1) + 1, s)[..., ::d]
        return self.grouped(a.permute(0, 1, *range(2 + dims, 2 + 2 * dims), *range(2, 2 + dims)), 1)

    def unfolded(self, a: Tensor) -> Tensor:
        """A copy of the patches, as [N, groups, I, T]."""
        dims = len(self.kernel_size)
        return self.patches(a).flatten(3 + dims).flatten(2, 2 + dims)

    def check(self, op: str, a: Tensor, g: Tensor | None = None) -> None:
        check_floats(op, a, *(() if g is None else (g,)), allow_half=True)
        kernel_size, stride, dilation, groups = self
        dims = len(kernel_size)
        if not (1 <= dims <= 3 and len(stride) == len(dilation) == dims == a.ndim - 2):
            raise ValueError(
                f"{op} needs a [N, channels, *size] with one kernel size, stride and dilation for "
                f"each of 1 to 3 axes, got {list(a.shape)}, {kernel_size}, {stride} and {dilation}"
            )
        if min(groups, *kernel_size, *stride, *dilation) < 1:
            raise ValueError(
                f"{op} needs a positive kernel size, stride, dilation and groups, "
                f"got {kernel_size}, {stride}, {dilation} and {groups}"
            )
        positions = self.positions(a)
        if any(count < 1 and k > 1 for count, k in zip(positions, kernel_size, strict=True)):
            raise ValueError(
                f"{op}: a kernel of {kernel_size} dilated by {dilation} does not fit in a "
                f"{list(a.shape)}; pad a first"
            )
        if g is not None and (list(g.shape[3:]) != positions or g.shape[0] != a.shape[0]):
            raise ValueError(
                f"{op}: a {list(a.shape)} gives positions {positions}, so it needs "
                f"g [N, C, O, *positions], but g is {list(g.shape)}"
            )
        for channels in (a.shape[1], *(() if g is None else (g.shape[2],))):
            if channels % groups:
                raise ValueError(f"{op}: {groups} groups do not divide {channels} channels")
