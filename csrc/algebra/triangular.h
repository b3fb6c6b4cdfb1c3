// Triangular solves on the register tile, and the Cholesky factorisation that they make up.
#pragma once

#include <cmath>
#include <limits>

#include "algebra/small.h"

namespace pylla::PYLLA_ISA {

// Forward substitution for the kTileRows steps of a panel that follow `solved` finished ones.
// `corner` is R's diagonal block there, with reciprocals on its diagonal.
template <class Real, int Vectors>
[[gnu::noinline]] void solve_tile(const Real* const* rows, Index step, Real* panel, Index solved,
                                  const Real (&corner)[kTileRows][kTileRows]) {
  Tile<Real, Vectors> tile(rows, step, panel, {0, solved});
  tile.for_each([&](int i, int v) {
    Real* const at = panel + (solved + i) * kTileCols<Real> + v * kLanes<Real>;
    Vector<Real> x = load(at) - tile.sums[i][v];
    unroll<kTileRows>([&](int j) {
      if (j < i) x -= corner[i][j] * tile.sums[j][v];
    });
    store(at, tile.sums[i][v] = x * corner[i][i]);
  });
}

// Solves the steps `block` of every panel, once earlier steps have been subtracted from them.
template <class Real>
void solve_block(const Matrix& lower, Range block, const Panels<Real>& panels) {
  const Rows<Real> strips(lower.block(block, block));
  for (Index i = 0; i < block.count; i += kTileRows) {
    Real corner[kTileRows][kTileRows] = {};
    for (Index r = 0; r < std::min(kTileRows, block.count - i); ++r) {
      for (Index c = 0; c <= r; ++c) corner[r][c] = strips.at(i)[r][(i + c) * strips.step];
      corner[r][r] = 1 / corner[r][r];
    }
    for (Index j = 0; j < panels.count; j += kTileCols<Real>) {
      with_vectors<Real>(panels.width(j), [&]<int Vectors>() {
        solve_tile<Real, Vectors>(strips.at(i), strips.step, panels.at(j, block.first), i, corner);
      });
    }
  }
}

// Replaces each row x of `panels` by R⁻¹x. Only the lower triangle of R is used.
//
// The solution is its own packed right operand. The loops nest the other way round from the
// product's, so that each block of R, the larger operand, is read once.
template <class Real>
void solve(const Matrix& lower, const Panels<Real>& panels) {
  for (const Range block : Blocks(panels.depth, kDepthBlock<Real>, kTileRows)) {
    solve_block(lower, block, panels);
    for (Range rows : Blocks(panels.depth - block.end(), 2 * kRowBlock, kTileRows)) {
      rows.first += block.end();
      const Rows<Real> strips(lower.block(rows, block));
      for (Index j = 0; j < panels.count; j += kTileCols<Real>) {
        Real* out[kTileRows];
        unroll<kTileRows>([&](int r) { out[r] = panels.at(j, rows.first + r); });
        with_vectors<Real>(panels.width(j), [&]<int Vectors>() {
          for (Index i = 0; i < rows.count; i += kTileRows) {
            fold_tile<Real, Vectors>(strips.at(i), strips.step, panels.at(j, block.first),
                                     {0, block.count}, out, i * kTileCols<Real>, Start::output, 0,
                                     0, Subtract{});
          }
        });
      }
    }
  }
}

// Replaces each row x of `panels` by R⁻ᵀx. With both its axes reversed, Rᵀ is lower triangular.
// R must be whole, and its axes flat.
template <class Real>
void solve_transposed(const Matrix& lower, const Panels<Real>& panels) {
  const Index M = panels.depth, down = lower.rows.stride(), across = lower.cols.stride();
  const auto reverse = [&] {
    for (Index j = 0; j < panels.count; j += kTileCols<Real>) {
      for (Index k = 0; k < M / 2; ++k) {
        std::swap_ranges(panels.at(j, k), panels.at(j, k + 1), panels.at(j, M - 1 - k));
      }
    }
  };
  const Matrix reversed{lower.data, lower.dtype, Axis(M, -across), Axis(M, -down)};
  reverse();
  solve(reversed.shifted((M - 1) * (down + across)), panels);
  reverse();
}

// Replaces each row x of a Scratch by R⁻¹x or R⁻ᵀx, reading each row or column of R once, in the
// order of memory. One axis of R must be contiguous and the other flat.
template <class Real>
void substitute(const Matrix& lower, bool transposed, const Dense<Real> rows) {
  constexpr Index kLines = 4;
  const Index M = rows.cols;
  const bool by_rows = lower.cols.is_contiguous();
  const Index stride = (by_rows ? lower.rows : lower.cols).stride();
  const bool meets_solved = by_rows != transposed;  // or else a line meets those still to solve
  for (Index done = 0; done < M; done += kLines) {
    const Index count = std::min(kLines, M - done);
    Index k[kLines];
    const Real* lines[kLines];
    unroll<kLines>([&](int r) {
      const Index step = std::min(done + r, M - 1);
      k[r] = transposed ? M - 1 - step : step;
      lines[r] = static_cast<const Real*>(lower.data) + k[r] * stride;
    });
    // The part of the lines that lies outside their diagonal block.
    const auto [low, high] = std::minmax(k[0], k[kLines - 1]);
    const Index first = by_rows ? 0 : high + 1, end = by_rows ? low : M;
    const Index whole = (end - first) / kLanes<Real> * kLanes<Real>;
    for (Index i = 0; i < rows.rows; ++i) {
      Real *const x = rows[i], solved[kLines] = {};
      for (Index r = 0; r < count; ++r) {
        Real known = meets_solved ? dot(lines[r] + first, x + first, whole) : 0;
        for (Index m = first + whole; meets_solved && m < end; ++m) known += lines[r][m] * x[m];
        for (Index q = 0; q < r; ++q) {
          known += solved[q] * (meets_solved ? lines[r][k[q]] : lines[q][k[r]]);
        }
        solved[r] = x[k[r]] = (x[k[r]] - known) / lines[r][k[r]];
      }
      if (meets_solved) continue;
#pragma GCC ivdep
      for (Index m = first; m < end; ++m) {
        x[m] -= solved[0] * lines[0][m] + solved[1] * lines[1][m] + solved[2] * lines[2][m] +
                solved[3] * lines[3][m];
      }
    }
  }
}

// `solve` or `solve_transposed` with a whole R. So few rows as leave the tile empty are bound by
// reading R, and go by substitution.
template <class Real>
void solve_rows(const Matrix& lower, bool transposed, const Panels<Real>& panels) {
  if (panels.count > 3 || !(lower.rows.is_contiguous() || lower.cols.is_contiguous())) {
    return transposed ? solve_transposed(lower, panels) : solve(lower, panels);
  }
  const Copy<Real> rows(panels.matrix());
  substitute(lower, transposed, rows);
  panels.pack(0, rows);
}

// out[j] −= ‖row j of `solved`‖².
template <class Real>
void subtract_squares(const Panels<Real>& solved, Real* out) {
  for (Index j = 0; j < solved.count; j += kTileCols<Real>) {
    Vector<Real> totals[kTileVectors] = {};
    for (const Range block : Blocks(solved.depth, 64)) {  // two levels of sums round less
      Vector<Real> sums[kTileVectors] = {};
      for (Index k = block.first; k < block.end(); ++k) {
        unroll<kTileVectors>([&](int v) {
          const Vector<Real> x = load(solved.at(j, k) + v * kLanes<Real>);
          sums[v] += x * x;
        });
      }
      unroll<kTileVectors>([&](int v) { totals[v] += sums[v]; });
    }
    for (Index i = 0; i < solved.width(j); ++i) {
      out[j + i] -= totals[i / kLanes<Real>][i % kLanes<Real>];
    }
  }
}

// Replaces the lower triangle of H by R, with H = RRᵀ, and leaves the upper undefined. From a
// pivot that is not positive onward, R is NaN.
template <class Real>
void cholesky(const Dense<Real>& h, int threads) {
  const Index M = h.rows;
  if (M <= 2 * kTileRows) {
    for (Index j = 0; j < M; ++j) {
      h[j][j] = h[j][j] > 0 ? std::sqrt(h[j][j]) : std::numeric_limits<Real>::quiet_NaN();
      for (Index i = j + 1; i < M; ++i) {
        h[i][j] /= h[j][j];
        for (Index k = j + 1; k <= i; ++k) h[i][k] -= h[i][j] * h[k][j];
      }
    }
    return;
  }
  // R₁₁ = chol H₁₁, then R₂₁ = H₂₁R₁₁⁻ᵀ, then R₂₂ = chol(H₂₂ − R₂₁R₂₁ᵀ).
  const Range head{0, std::min(M / 2, kDepthBlock<Real>) / kTileRows * kTileRows};
  const Range tail{head.count, M - head.count};
  const Dense<Real> corner = h.block(head, head), below = h.block(tail, head);
  const Dense<Real> rest = h.block(tail, tail);
  cholesky(corner, threads);
  threads = threads_for(0.5 * tail.count * head.count * head.count, threads);
  const Blocks blocks(tail.count, 128, kTileCols<Real>, threads);
  parallel_for(blocks.count(), threads, [&](Index task) {
    const Dense<Real> part = below.row_block(blocks[task]);
    const Panels<Real> panels(part);
    solve(corner, panels);
    read(panels.matrix(), part);
  });
  parallel_product<Real>(below, below, rest.matrix().only(Triangle::lower), Start::output, threads,
                         Subtract{});
  cholesky(rest, threads);
}

// Replaces a contiguous H, of which only the lower triangle is used, by R.
template <class Real>
void cholesky_in_place(const Array& square, int threads) {
  const Dense<Real> h = as_dense<Real>(square, 1);
  cholesky(h, threads);
  clear_upper(h);
}

}  // namespace pylla::PYLLA_ISA
