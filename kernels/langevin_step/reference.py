from math import sqrt

from torch import Tensor

from ..philox.reference import normals
from . import DAMPING, SCHEMES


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
) -> tuple[Tensor, Tensor]:
    stream = key.new_zeros(1)
    noise = normals(key, stream, stream, position.numel()).to(position).view_as(position)
    force = gradient.sub(position, alpha=precision)
    force = force if scale is None else scale * force
    if SCHEMES[scheme] == "sghmc":
        kicked = memory + step_size * force
        memory = decay * kicked + sqrt(temperature * (1 - decay**2)) * noise
        move = step_size / 2 * (kicked + memory)
    else:
        memory = memory.clone()
        if SCHEMES[scheme] == "psgld":
            memory.mul_(decay).addcmul_(force, force, value=1 - decay)
            gain = 1 / (memory.sqrt() + DAMPING)
            force, noise = gain * force, gain.sqrt() * noise
        move = step_size * force + sqrt(2 * step_size * temperature) * noise
    return position + (move if scale is None else scale * move), memory
