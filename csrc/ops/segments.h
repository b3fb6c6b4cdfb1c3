// One segment of a packed Jacobian, as matrices.
#pragma once

#include "algebra/matrix.h"

namespace pylla::PYLLA_ISA {

// These columns of a matrix and the T − 1 sets that follow, with T as an innermost axis of its
// rows.
inline Matrix over_positions(const Matrix& whole, Range cols, Index T) {
  Matrix matrix = whole.col_block(cols);
  matrix.rows.nest(T, cols.count * matrix.cols.stride());
  return matrix;
}

// a [(N, T), I].
inline Matrix inputs_of(const Factors& factors, const Segment& segment) {
  return over_positions(as_matrix(factors.a, 1), {segment.a_start, segment.I}, segment.T);
}

// g [(N, C, T), O].
inline Matrix outputs_of(const Factors& factors, const Segment& segment) {
  return over_positions(as_matrix(factors.g, 2), {segment.g_start, segment.O}, segment.T);
}

}  // namespace pylla::PYLLA_ISA
