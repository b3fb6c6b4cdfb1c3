// Philox4x32-10 and normal noise from it, as kernels/philox/__init__.py defines them.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "algebra/range.h"
#include "algebra/simd.h"

namespace pylla::PYLLA_ISA::philox {

using Word = std::uint32_t;
using Floats = Vector<float>;
using Words = Vector<Word>;
using Integers = Vector<std::int32_t>;
using Pairs = Vector<std::uint64_t>;

// Sixteen counters give a group of 64 normals.
constexpr Index kCounters = 16, kGroup = 4 * kCounters, kMaxGroups = 8;

// The 64-bit products of the lanes' low halves, an instruction that gcc does not find by itself.
[[gnu::always_inline]] inline Pairs multiply(Pairs x, Word factor) {
  const Pairs y = Pairs{} + factor;
#if defined(__AVX512F__)
  return Pairs(_mm512_maskz_mul_epu32(0xFF, __m512i(x), __m512i(y)));
#elif defined(__AVX2__)
  return Pairs(_mm256_mul_epu32(__m256i(x), __m256i(y)));
#elif defined(__SSE2__) && PYLLA_VECTOR_BYTES == 16
  return Pairs(_mm_mul_epu32(__m128i(x), __m128i(y)));
#else
  return (x & 0xFFFFFFFF) * y;
#endif
}

[[gnu::always_inline]] inline std::uint64_t multiply(std::uint64_t x, Word factor) {
  return (x & 0xFFFFFFFF) * factor;
}

// Each word is the low half of a 64-bit lane, whose high half is ignored and left as garbage.
// Several counters go through a round together, to fill the time that a product takes.
template <class Lanes, std::size_t Count>
[[gnu::always_inline]] inline void encrypt(Lanes (&counters)[Count][4], std::uint64_t key) {
  Word low = key, high = key >> 32;
  unroll<10>([&](int) {
    unroll<Count>([&](int i) {
      Lanes(&c)[4] = counters[i];
      const Lanes a = multiply(c[0], 0xD2511F53), b = multiply(c[2], 0xCD9E8D57);
      c[0] = (b >> 32) ^ (c[1] ^ low), c[1] = b;
      c[2] = (a >> 32) ^ (c[3] ^ high), c[3] = a;
    });
    low += 0x9E3779B9, high += 0xBB67AE85;
  });
}

inline std::array<double, 4> uniforms(std::uint64_t key, Word chain, Word tick) {
  std::uint64_t counter[1][4] = {{0, 0xFFFFFFFF, chain, tick}};
  encrypt(counter, key);
  std::array<double, 4> values;
  for (int i = 0; i < 4; ++i) values[i] = (Word(counter[0][i]) + 0.5) * 0x1p-32;
  return values;
}

// √(−2 log u), with u in (0, 1] from the word's high 31 bits.
[[gnu::always_inline]] inline Floats radius(Words word) {
  const Floats u = (__builtin_convertvector(Integers(word >> 1), Floats) + 0.5f) * 0x1p-31f;
  // u = 2ᵉ m with m in [√½, √2), and log m = 2 atanh(s) for s = (m − 1) / (m + 1).
  const Integers e = (Integers(u) - std::bit_cast<int>(std::numbers::sqrt2_v<float> / 2)) >> 23;
  const Floats m = Floats(Words(u) - (Words(e) << 23)), s = (m - 1) / (m + 1), t = s * s;
  const Floats log_m = s * (2 + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9)))));
  float lanes[kLanes<float>];
  store(lanes, -2 * (__builtin_convertvector(e, Floats) * std::numbers::ln2_v<float> + log_m));
#pragma GCC unroll 1
  for (float& lane : lanes) lane = std::sqrt(lane);
  return load(lanes);
}

// Box and Muller's pair, of radius r. The word's high 31 bits are an angle in [−π/2, π/2), and
// its lowest bit the sign of the cosine, so Taylor series need no reduction of the range.
[[gnu::always_inline]] inline void store_pair(Floats r, Words word, float* to) {
  const Floats x = __builtin_convertvector(Integers(word) >> 1, Floats) *
                   (std::numbers::pi_v<float> * 0x1p-31f);
  const Floats t = -x * x;
  Floats sine = Floats{} + 1.f / 39916800, cosine = Floats{} + 1.f / 479001600;
  for (const float n : {362880.f, 5040.f, 120.f, 6.f, 1.f}) sine = sine * t + 1 / n;
  for (const float n : {3628800.f, 40320.f, 720.f, 24.f, 2.f, 1.f}) cosine = cosine * t + 1 / n;
  store(to, Floats(Words(r * cosine) ^ (word << 31)));
  store(to + kCounters, r * x * sine);
}

// Writes these groups of the stream (chain, tick), eight at most, to `out`. Each stage has a loop
// of its own, short enough for the processor to overlap its iterations' long chains of latencies.
inline void normals(std::uint64_t key, Word chain, Word tick, Range groups, float* out) {
  constexpr Index kStep = kLanes<float>;
  Word words[kMaxGroups * kGroup];
  const auto place = [](Index counter) {
    return counter / kCounters * kGroup + counter % kCounters;
  };
  const Range all = groups * kCounters;
  Pairs even;
  for (Index lane = 0; lane < kStep / 2; ++lane) even[lane] = 2 * lane;
  for (Index at = 0; at < all.count; at += kStep) {
    const Pairs index = even + std::uint64_t(all.first + at), zero{};
    Pairs counters[2][4] = {{index, index >> 32, zero + chain, zero + tick},
                            {index + 1, index >> 32, zero + chain, zero + tick}};
    encrypt(counters, key);
    unroll<4>([&](int i) {
      const Pairs both = (counters[0][i] & 0xFFFFFFFF) | counters[1][i] << 32;
      store(words + place(at) + i * kCounters, Words(both));
    });
  }
  const auto each_pair = [&](const auto& body) {
    for (Index pair = 0; pair < groups.count * kGroup; pair += 2 * kCounters) {
      unroll<kCounters / kStep>([&](int i) { body(pair + i * kStep); });
    }
  };
  each_pair([&](Index at) { store(out + at, radius(load(words + at))); });
  each_pair([&](Index at) { store_pair(load(out + at), load(words + at + kCounters), out + at); });
}

}  // namespace pylla::PYLLA_ISA::philox
