// Vectors of the instruction set being compiled, through gcc's vector extensions.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels.h"

namespace pylla::PYLLA_ISA {

template <class Real, int Lanes>
struct VectorOf {
  typedef Real type __attribute__((vector_size(Lanes * sizeof(Real))));
};

template <class Real>
constexpr Index kLanes = PYLLA_VECTOR_BYTES / sizeof(Real);

template <class Real, int Lanes = kLanes<Real>>
using Vector = typename VectorOf<Real, Lanes>::type;

template <class Real>
constexpr Dtype kDtype = std::is_same_v<Real, float> ? Dtype::float32 : Dtype::float64;

// Calls body(0), ..., body(Count − 1) with constants, so that arrays they index stay in registers.
template <int Count, class Body>
[[gnu::always_inline]] inline void unroll(const Body& body) {
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i) body(i);
}

template <class Real>
[[gnu::always_inline]] inline Vector<Real> load(const Real* from) {
  Vector<Real> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Real>
[[gnu::always_inline]] inline void store(Real* to, Vector<Real> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class Real, int Lanes = kLanes<Real>>
[[gnu::always_inline]] inline Real sum_lanes(Vector<Real, Lanes> vector) {
  if constexpr (Lanes == 2) {
    return vector[0] + vector[1];
  } else {
    Vector<Real, Lanes / 2> halves[2];
    std::memcpy(halves, &vector, sizeof vector);
    return sum_lanes<Real, Lanes / 2>(halves[0] + halves[1]);
  }
}

}  // namespace pylla::PYLLA_ISA
