// Exponentials and activations of whole vectors, within a few roundings. NaN passes through.
#pragma once

#include <array>
#include <limits>
#include <numbers>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "algebra/simd.h"

namespace pylla::PYLLA_ISA {

// x within ±limit. Against a constant, gcc would compare and blend, at twice the cost.
template <class Real>
[[gnu::always_inline]] inline Vector<Real> clamp(Vector<Real> x, Real limit) {
  const Vector<Real> high = Vector<Real>{} + limit;
#ifdef __AVX2__
  if constexpr (std::is_same_v<Real, float> && sizeof x == 32) {
    return _mm256_max_ps(-high, _mm256_min_ps(high, x));
  }
#endif
  x = high < x ? high : x;
  return -high > x ? -high : x;
}

// eˣ = scale (1 + rest), where scale = 2ᵏ and rest = expm1(x − k log 2) is a Taylor series.
// x is first held to the range in which 2ᵏ is a normal number.
// Several vectors take each step together, which fills the time that the steps wait on each other.
template <class Real, int Count = 1>
struct Exponential {
  using Reals = Vector<Real>;
  Reals scale[Count], rest[Count];

  // Of argument(0), ..., argument(Count − 1).
  template <class Argument>
  [[gnu::always_inline]] explicit Exponential(const Argument& argument) {
    Reals r[Count];
    unroll<Count>([&](int v) {
      const Reals x = clamp<Real>(argument(v), kSingle ? 86 : 707);
      // The sum is rounded to an integer, and its low bits are the exponent field of 2ᵏ.
      const Reals rounded = x * std::numbers::log2e_v<Real> + kShifter, k = rounded - kShifter;
      scale[v] = Reals(Vector<Bits>(rounded) << kMantissa);
      r[v] = x - k * kLog2High - k * kLog2Low;
      rest[v] = Reals{} + kTaylor[kDegree];
    });
    unroll<kDegree - 1>([&](int i) {
      unroll<Count>([&](int v) { rest[v] = rest[v] * r[v] + kTaylor[kDegree - 1 - i]; });
    });
    unroll<Count>([&](int v) { rest[v] *= r[v]; });
  }

  Reals value(int v = 0) const { return scale[v] * rest[v] + scale[v]; }
  Reals less_one(int v) const { return scale[v] * rest[v] + (scale[v] - 1); }

 private:
  static constexpr bool kSingle = std::is_same_v<Real, float>;
  using Bits = std::conditional_t<kSingle, std::uint32_t, std::uint64_t>;
  static constexpr int kMantissa = std::numeric_limits<Real>::digits - 1;
  static constexpr int kDegree = kSingle ? 7 : 13;
  static constexpr Real kShifter = kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  // log 2 in two parts, of which the first times k is exact.
  static constexpr Real kLog2High = kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr Real kLog2Low = kSingle ? 1.42860682030941723e-6 : 1.90821492927058770e-10;
  static constexpr auto kTaylor = [] {
    std::array<Real, kDegree + 1> terms{};
    double factorial = 1;
    for (int n = 1; n <= kDegree; ++n) terms[n] = 1 / (factorial *= n);
    return terms;
  }();
};

// An activation's `apply` replaces this many vectors at z by the activations of z + bias. Its
// `pull` gives the gradient before the activation h, from the gradient g after it.
constexpr int kTogether = 4;

template <class Real>
struct Tanh {
  [[gnu::always_inline]] static void apply(Real* z, Real bias) {
    if constexpr (std::is_same_v<Real, float>) {
      // x P(x²) / Q(x²) with the least largest relative error on [0, 9], beyond which tanh is 1.
      constexpr float kP[] = {1.34198253e-08f, 2.0661264e-05f, 0.00349899614f, 0.133839801f, 1};
      constexpr float kQ[] = {7.80473044e-07f, 0.000329103845f, 0.0258902069f, 0.46717301f, 1};
      return unroll<kTogether>([&](int v) {
        const Vector<float> x = clamp<float>(load(z + v * kLanes<float>) + bias, 9), t = x * x;
        Vector<float> p = kP[0] * t + kP[1], q = kQ[0] * t + kQ[1];
        unroll<3>([&](int i) { p = p * t + kP[i + 2], q = q * t + kQ[i + 2]; });
        store(z + v * kLanes<float>, x * p / q);
      });
    }
    const Exponential<Real, kTogether> e(
        [&](int v) { return 2 * load(z + v * kLanes<Real>) + 2 * bias; });
    unroll<kTogether>(
        [&](int v) { store(z + v * kLanes<Real>, e.less_one(v) / (e.less_one(v) + 2)); });
  }
  static Vector<Real> pull(Vector<Real> g, Vector<Real> h) { return g * (1 - h * h); }
};

template <class Real>
struct Sigmoid {
  [[gnu::always_inline]] static void apply(Real* z, Real bias) {
    const Exponential<Real, kTogether> e([&](int v) { return -bias - load(z + v * kLanes<Real>); });
    unroll<kTogether>([&](int v) { store(z + v * kLanes<Real>, 1 / (1 + e.value(v))); });
  }
  static Vector<Real> pull(Vector<Real> g, Vector<Real> h) { return g * (h - h * h); }
};

template <class Real>
struct Relu {
  [[gnu::always_inline]] static void apply(Real* z, Real bias) {
    unroll<kTogether>([&](int v) {
      const Vector<Real> sum = load(z + v * kLanes<Real>) + bias;
      store(z + v * kLanes<Real>, sum < 0 ? Vector<Real>{} : sum);
    });
  }
  static Vector<Real> pull(Vector<Real> g, Vector<Real> h) { return h > 0 ? g : Vector<Real>{}; }
};

template <class Real, class Body>
void with_activation(Activation activation, const Body& body) {
  switch (activation) {
    case Activation::tanh:
      return body(Tanh<Real>{});
    case Activation::sigmoid:
      return body(Sigmoid<Real>{});
    case Activation::relu:
      return body(Relu<Real>{});
  }
}

}  // namespace pylla::PYLLA_ISA
