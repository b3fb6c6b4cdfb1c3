// Products within one example, whose few rows would leave most of a tile empty. Vectors run along
// the rows here, so these must be padded with zeros to whole vectors, as a Scratch's are.
#pragma once

#include "algebra/product.h"

namespace pylla::PYLLA_ISA {

// From this many rows on, the tile is the faster way.
constexpr Index kManyRows = 32;

template <class Real>
Real dot(const Real* x, const Real* y, Index count) {
  constexpr Index kStep = kLanes<Real>;
  Vector<Real> sums[4] = {};
  Index k = 0;
  for (; k + 3 * kStep < count; k += 4 * kStep) {
    unroll<4>([&](int v) { sums[v] += load(x + k + v * kStep) * load(y + k + v * kStep); });
  }
  for (; k < count; k += kStep) sums[0] += load(x + k) * load(y + k);
  return sum_lanes<Real>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Adds scale · x yᵀ to `out`, or to its lower triangle, by Height × Width dot products at a time.
// x[i] and y[j] point to rows of whole vectors.
template <int Height, int Width, class Real, class Left>
void add_dots(Real scale, const Left& x, const Dense<Real>& y, const Dense<Real> out,
              Triangle part = Triangle::both) {
  const Index depth = y.cols;
  const auto end_of = [&](Index row) { return part == Triangle::lower ? row + 1 : out.cols; };
  for (Index i = 0; i < out.rows; i += Height) {
    const Real *left[Height], *right[Width];
    unroll<Height>([&](int r) { left[r] = x[std::min(i + r, out.rows - 1)]; });
    for (Index j = 0; j < std::min(end_of(i + Height - 1), out.cols); j += Width) {
      unroll<Width>([&](int c) { right[c] = y[std::min(j + c, out.cols - 1)]; });
      // Each tile fetches a row of the next strip, which would otherwise all miss at once.
      const Real* const ahead = x[std::min(i + Height + j / Width % Height, out.rows - 1)];
      Vector<Real> sums[Height * Width] = {};
      for (Index k = 0; k < depth; k += kLanes<Real>) {
        if constexpr (std::is_same_v<Left, Rows<Real>>) __builtin_prefetch(ahead + k, 0, 2);
        unroll<Height * Width>(
            [&](int e) { sums[e] += load(left[e / Width] + k) * load(right[e % Width] + k); });
      }
      unroll<Height * Width>([&](int e) {
        const Index row = i + e / Width, col = j + e % Width;
        if (row < out.rows && col < end_of(row)) out[row][col] += scale * sum_lanes<Real>(sums[e]);
      });
    }
  }
}

// out = left · rightᵀ, for a right of few rows and a long depth. The left is read in place
// where it holds whole, adjacent vectors of Reals.
template <class Real>
void narrow_product(const Matrix& left, const Matrix& right, const Matrix& out) {
  const Scratch<Real> sums(left.rows.count, right.rows.count);
  sums.fill(0);
  for (const Range depth : Blocks(left.cols.count, 4096 / sizeof(Real), kLanes<Real>)) {
    const Copy<Real> copy(right.col_block(depth));
    for (const Range rows : Blocks(sums.rows, 2 * kRowBlock, 4)) {
      const Matrix strips = left.block(rows, depth);
      if (depth.count % kLanes<Real> || left.dtype != kDtype<Real> || !left.cols.is_contiguous()) {
        for (const Range few : Blocks(rows.count, 4, 4)) {
          add_dots<4, 3, Real>(1, Copy<Real>(strips.row_block(few)), copy,
                               sums.row_block(rows).row_block(few));
        }
      } else {
        add_dots<4, 3, Real>(1, Rows<Real>(strips), copy, sums.row_block(rows));
      }
    }
  }
  write(sums, out);
}

// Adds scale · x yᵀ to the lower triangle of `out`, and leaves the upper undefined.
template <class Real>
void add_lower_dots(Real scale, const Dense<Real>& x, const Dense<Real>& y,
                    const Dense<Real>& out) {
  if (x.rows == 1) {
    out[0][0] += scale * dot(x[0], y[0], x.cols);
    return;
  }
  if (x.rows >= kManyRows) {
    const auto add_scaled = [scale](auto sum, auto dots, Index, Index) {
      return sum + scale * dots;
    };
    return product<Real>(x, y, out.matrix().only(Triangle::lower), Start::output, add_scaled);
  }
  add_dots<2, 4>(scale, x, y, out, Triangle::lower);
}

// out = x yᵀ, where that is known to be symmetric.
template <class Real>
void symmetric_dots(const Dense<Real>& x, const Dense<Real>& y, const Dense<Real>& out) {
  out.fill(0);
  add_lower_dots<Real>(1, x, y, out);
  mirror(out);
}

// `out` may be `x`.
template <class Real>
void scale_row(Real scale, const Real* x, Index count, Real* out) {
  for (Index k = 0; k < count; k += kLanes<Real>) store(out + k, scale * load(x + k));
}

// out = weights · x, for square weights.
template <class Real>
void mix_rows(const Dense<Real>& weights, const Dense<Real>& x, const Dense<Real>& out) {
  if (x.rows == 1) return scale_row(weights[0][0], x[0], x.cols, out[0]);
  if (x.rows >= kTileRows) return product<Real>(weights, x.matrix().transposed(), out, Start::zero);
  for (Index i = 0; i < x.rows; ++i) {
    for (Index k = 0; k < x.cols; k += kLanes<Real>) {
      Vector<Real> sum{};
      for (Index j = 0; j < x.rows; ++j) sum += weights[i][j] * load(x[j] + k);
      store(out[i] + k, sum);
    }
  }
}

// out = scale · (x + xᵀ). `out` may be `x`.
template <class Real>
void add_transpose(Real scale, const Dense<Real>& x, const Dense<Real>& out) {
  for (Index i = 0; i < x.rows; ++i) {
    for (Index j = 0; j <= i; ++j) out[i][j] = out[j][i] = scale * (x[i][j] + x[j][i]);
  }
}

}  // namespace pylla::PYLLA_ISA
