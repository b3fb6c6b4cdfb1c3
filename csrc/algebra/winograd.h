// Winograd's minimal filtering: K sums y[k] = Σ_m g[m] a[m + k] of 7 − K terms from six products.
//
// It is the transpose of multiplying two polynomials by their values at six points, here 0, ±p, ±q
// and ∞:  y = combine(evaluate(g) ⊙ differences(a)). Each step runs on vectors, lane by lane.
#pragma once

#include <array>

#include "algebra/simd.h"

namespace pylla::PYLLA_ISA {

constexpr int kPoints = 6;

template <class Real, int K>
struct Filtering {
  static constexpr int kTerms = kPoints + 1 - K;
  template <int Count>
  using Values = std::array<Vector<Real>, Count>;

  // Their powers are exact, and nearly reciprocal points round less than the usual 1 and 2.
  static constexpr Real kPairs[2] = {0.625, 1.5};

  // The polynomial with coefficients g, at each point.
  [[gnu::always_inline]] static Values<kPoints> evaluate(const Values<kTerms>& g) {
    static_assert(kTerms == 2 || kTerms == 4);
    Values<kPoints> at;
    at[0] = g[0], at[5] = g[kTerms - 1];
    unroll<2>([&](int pair) {
      const Real p = kPairs[pair];
      Vector<Real> even = g[0], odd = g[1];
      if constexpr (kTerms == 4) even += p * p * g[2], odd += p * p * g[3];
      at[1 + 2 * pair] = even + p * odd, at[2 + 2 * pair] = even - p * odd;
    });
    return at;
  }

  // For each point, a weighted by the coefficients of that point's Lagrange polynomial.
  [[gnu::always_inline]] static Values<kPoints> differences(const Values<kPoints>& a) {
    constexpr Real kProduct = kPairs[0] * kPairs[0] * kPairs[1] * kPairs[1];
    constexpr Real kSum = kPairs[0] * kPairs[0] + kPairs[1] * kPairs[1];
    Values<kPoints> at;
    at[0] = a[0] + (a[4] - kSum * a[2]) * (1 / kProduct);
    at[5] = a[5] + kProduct * a[1] - kSum * a[3];
    unroll<2>([&](int pair) {
      const Real p = kPairs[pair], q = kPairs[1 - pair], scale = 1 / (2 * p * p * (p * p - q * q));
      const Vector<Real> even = a[4] - q * q * a[2], odd = a[3] - q * q * a[1];
      at[1 + 2 * pair] = scale * (even + p * odd), at[2 + 2 * pair] = scale * (even - p * odd);
    });
    return at;
  }

  // y[k] = Σ_points pointᵏ × its product.
  [[gnu::always_inline]] static Values<K> combine(const Values<kPoints>& at) {
    const Vector<Real> first[2] = {at[1] + at[2], at[1] - at[2]};
    const Vector<Real> second[2] = {at[3] + at[4], at[3] - at[4]};
    Values<K> y;
    Real p = 1, q = 1;
    unroll<K>([&](int k) {
      y[k] = p * first[k % 2] + q * second[k % 2];
      p *= kPairs[0], q *= kPairs[1];
    });
    y[0] += at[0], y[K - 1] += at[5];
    return y;
  }
};

}  // namespace pylla::PYLLA_ISA
