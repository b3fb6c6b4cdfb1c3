"""Device functions. `tl.philox` is Philox4x32-10, with the seed's low word first."""

import triton
import triton.language as tl


@triton.jit
def _encrypt(key, low, high, chain, tick):
    zero = low * 0
    return tl.philox(
        tl.load(key),
        low.to(tl.uint32),
        (zero + high).to(tl.uint32),
        (zero + chain).to(tl.uint32),
        (zero + tick).to(tl.uint32),
    )


@triton.jit
def _unit(word):
    return (word.to(tl.float64) + 0.5) / 4294967296


@triton.jit
def uniforms(key, chain, tick):
    """The first three of the stream's uniforms."""
    words = _encrypt(key, chain * 0, -1, chain, tick)
    return _unit(words[0]), _unit(words[1]), _unit(words[2])


@triton.jit
def _pair(first, second):
    radius = tl.sqrt(-2 * tl.log(((first >> 1).to(tl.float32) + 0.5) * 2.0**-31))
    angle = (second.to(tl.int32, bitcast=True) >> 1).to(tl.float32) * (3.141592653589793 * 2.0**-31)
    return tl.where((second & 1) == 0, radius, -radius) * tl.cos(angle), radius * tl.sin(angle)


@triton.jit
def normals(key, chain, tick, start, TILE: tl.constexpr):
    """The stream's normals from `start` on. Both it and the tile are multiples of 64."""
    counters = tl.cast(start, tl.int64) // 4 + tl.arange(0, TILE // 4)
    words = _encrypt(key, counters, counters >> 32, chain, tick)
    a, b = _pair(words[0], words[1])
    c, d = _pair(words[2], words[3])
    groups = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (TILE // 64, 16, 4))
    return tl.reshape(tl.permute(groups, (0, 2, 1)), (TILE,))
