"""A step of stochastic-gradient dynamics, fused with the drawing of its noise."""

from typing import Any

import torch
from torch import Tensor

from .._op import check_floats, define
from ..philox import check_key

SCHEMES = ("sgld", "psgld", "sghmc")
# Bounds the gain of psgld where the gradient has been zero.
DAMPING = 1e-5


def _allocate(
    position: Tensor,
    gradient: Tensor,
    memory: Tensor,
    scale: Tensor | None,
    key: Tensor,
    scheme: int,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    check_floats("langevin_step", position, gradient, memory, *([] if scale is None else [scale]))
    check_key("langevin_step", key, position)
    shape = position.shape
    if (
        position.ndim != 2
        or gradient.shape != shape
        or memory.shape != (shape if scheme else (0,))
        or (scale is not None and scale.shape != shape[1:])
    ):
        raise ValueError(
            "langevin_step takes position, gradient and memory (unless the scheme is sgld) of one "
            f"shape [chains, D], and scale [D], got {list(shape)}, {list(gradient.shape)}, "
            f"{list(memory.shape)} and {None if scale is None else list(scale.shape)}"
        )
    return position.new_empty(shape), memory.new_empty(memory.shape)


_op = define(
    __name__,
    "langevin_step(Tensor position, Tensor gradient, Tensor memory, Tensor? scale, Tensor key, "
    "int scheme, float step_size, float decay, float temperature, float precision) "
    "-> (Tensor, Tensor)",
    _allocate,
)


def langevin_step(
    scheme: str,
    position: Tensor,
    gradient: Tensor,
    memory: Tensor | None,
    key: Tensor,
    step_size: float,
    decay: float = 0.0,
    temperature: float = 1.0,
    scale: Tensor | None = None,
    precision: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """The next position and memory, all [chains, D]. They carry no gradient.

    With h the step size, a the decay, T the temperature, s the scale [D] and ξ the normals of
    `key`, the position moves by s·d. The force f = s·(gradient − precision·position) includes that
    of a centred Gaussian prior.

        sgld    no memory                              d = h f + √(2hT) ξ
        psgld   v' = a v + (1 − a) f²                  d = hG f + √(2hGT) ξ,  G = 1 / (√v' + 10⁻⁵)
        sghmc   p' = a (p + h f) + √(T (1 − a²)) ξ     d = h (p + h f + p') / 2

    The last is the BAOAB splitting (Leimkuhler and Matthews, 2013), its two half kicks joined.
    """
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {SCHEMES}, got {scheme!r}")
    if not (step_size > 0 and 0 <= decay <= 1 and temperature >= 0 and precision >= 0):
        raise ValueError(
            "langevin_step needs step_size > 0, decay in [0, 1], temperature ≥ 0, precision ≥ 0, "
            f"got {step_size}, {decay}, {temperature} and {precision}"
        )
    with torch.no_grad():
        moved, remembered = _op(
            position.contiguous(),
            gradient.contiguous(),
            position.new_empty(0) if memory is None else memory.contiguous(),
            None if scale is None else scale.contiguous(),
            key,
            SCHEMES.index(scheme),
            step_size,
            decay,
            temperature,
            precision,
        )
    return moved, None if memory is None else remembered
