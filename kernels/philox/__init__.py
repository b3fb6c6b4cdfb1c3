"""The random numbers that the samplers' ops draw, the same in all three forms.

Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) turns a 64-bit key and a counter of four words
into four random words, so no form's schedule or vector width changes a draw. A stream is named by
(chain, tick), the counter's last two words:

- Its normals come in groups of 64. Counter 16·group + j gives entries j, 16 + j, 32 + j and 48 + j
  of the group, as two Box-Muller pairs in float32. They reach 6.66 standard deviations.
- Its four uniforms come from the counter (0, 2³² − 1), which no normal uses.
"""

import torch
from torch import Tensor


def draw_key(generator: torch.Generator) -> Tensor:
    """A fresh key. It stays on the generator's device, so drawing it never waits for a GPU."""
    return torch.randint(2**63 - 1, (), generator=generator, device=generator.device)


def check_key(op: str, key: Tensor, like: Tensor) -> None:
    if key.ndim or key.dtype != torch.int64 or key.device != like.device:
        raise ValueError(f"{op} takes a key that is one int64 on {like.device}, got {key!r}")
