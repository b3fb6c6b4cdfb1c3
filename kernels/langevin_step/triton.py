"""One tile of the flattened chains for each program."""

from math import sqrt

import triton
import triton.language as tl
from torch import Tensor

from .._triton import define_kernel, launch
from ..philox.triton import normals
from . import DAMPING, SCHEMES

_TILE = 1024


@define_kernel()
def _langevin_kernel(
    out, out_memory, position, gradient, memory, scale, key, count: tl.int64, D,
    step_size: tl.float64, decay: tl.float64, spread: tl.float64, precision: tl.float64,
    SCHEME: tl.constexpr, DAMPING: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    h, a = tl.full((), step_size, DTYPE), tl.full((), decay, DTYPE)
    start = tl.program_id(0).to(tl.int64) * TILE
    index = start + tl.arange(0, TILE)
    inside = index < count
    noise = tl.full((), spread, DTYPE) * normals(key, 0, 0, start, TILE).to(DTYPE)
    s = 1 if scale is None else tl.load(scale + index % D)
    x = tl.load(position + index, inside, other=0)
    force = s * (tl.load(gradient + index, inside, other=0) - tl.full((), precision, DTYPE) * x)
    if SCHEME == "sghmc":
        kicked = tl.load(memory + index, inside, other=0) + h * force
        momentum = a * kicked + noise
        tl.store(out_memory + index, momentum, inside)
        move = h / 2 * (kicked + momentum)
    elif SCHEME == "psgld":
        rate = tl.full((), 1 - decay, DTYPE)  # 1 − a would have lost its digits
        squares = a * tl.load(memory + index, inside, other=0) + rate * force * force
        tl.store(out_memory + index, squares, inside)
        gain = 1 / (tl.sqrt(squares) + DAMPING)
        move = h * gain * force + tl.sqrt(gain) * noise
    else:
        move = h * force + noise
    tl.store(out + index, x + s * move, inside)


def langevin_step(
    position: Tensor,
    gradient: Tensor,
    memory: Tensor,
    scale: Tensor | None,
    key: Tensor,
    scheme: int,
    step_size: float,
    decay: float,
    temperature: float,
    precision: float,
    out: Tensor,
    out_memory: Tensor,
) -> None:
    name, count = SCHEMES[scheme], position.numel()
    spread = sqrt(temperature * (1 - decay**2 if name == "sghmc" else 2 * step_size))
    launch(
        _langevin_kernel, (triton.cdiv(count, _TILE),), out, out_memory, position, gradient, memory,
        scale, key, count, position.shape[1], step_size, decay, spread, precision,
        SCHEME=name, DAMPING=DAMPING, TILE=_TILE,
    )  # fmt: skip
