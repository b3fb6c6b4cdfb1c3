from math import pi

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def encrypt(key: Tensor, *counter: Tensor) -> tuple[Tensor, ...]:
    """Four random words for each counter. Words are held in int64, whose products wrap."""
    c0, c1, c2, c3 = counter
    low, high = key, key >> 32
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = ((b >> 32) ^ c1 ^ low) & _WORD, b, ((a >> 32) ^ c3 ^ high) & _WORD, a
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return c0, c1 & _WORD, c2, c3 & _WORD


def uniforms(key: Tensor, chain: Tensor, tick: Tensor) -> Tensor:
    """[4, streams] in (0, 1), as float64."""
    zero = torch.zeros_like(chain)
    return (torch.stack(encrypt(key, zero, zero + _WORD, chain, tick)).double() + 0.5) * 2.0**-32


def _pair(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    radius = (-2 * (((first >> 1).float() + 0.5) * 2.0**-31).log()).sqrt()
    angle = (second.int() >> 1).float() * (pi * 2.0**-31)
    return radius * angle.cos() * (1 - 2 * (second & 1)), radius * angle.sin()


def normals(key: Tensor, chain: Tensor, tick: Tensor, count: int) -> Tensor:
    """The first `count` normals of each stream: [streams, count], as float32."""
    index = torch.arange((count + 63) // 64 * 16, device=key.device).view(-1, 16)
    words = encrypt(key, index & _WORD, index >> 32, chain[:, None, None], tick[:, None, None])
    return torch.stack([*_pair(*words[:2]), *_pair(*words[2:])], 2).flatten(1)[:, :count]
