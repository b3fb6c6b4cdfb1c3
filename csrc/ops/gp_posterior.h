// prior[n] − V[n] V[n]ᵀ with rows V[n, c] = R⁻¹ cross[n, c]. Each task packs some rows of cross,
// solves them in their panels, reduces them and drops them.
#pragma once

#include "algebra/small.h"
#include "algebra/triangular.h"

namespace pylla::PYLLA_ISA {

// Calls body(rows, V) on blocks of cross's rows that keep groups of `together` rows whole.
template <class Real, class Body>
void for_solved_blocks(const Array& chol, const Array& cross, Index together, int threads,
                       const Body& body) {
  const Matrix all = as_matrix(cross, 2);
  const Index rows = all.rows.count, M = all.cols.count;
  if (!rows) return;
  threads = threads_for(0.5 * rows * M * (M + 32), threads);
  // Each block reads all of R, so a large R calls for many rows, and a small one for few enough
  // to stay in the cache.
  const Index limit = std::clamp<Index>(M / 2, 96, M <= 2048 ? 512 : 256);
  const Blocks blocks(rows, limit, together > 1 ? together : kTileCols<Real>, threads);
  parallel_for(blocks.count(), threads, [&](Index task) {
    const Panels<Real> solved(all.row_block(blocks[task]));
    solve_rows(as_matrix(chol, 1), false, solved);
    body(blocks[task], solved);
  });
}

template <class Real>
void gp_posterior(const Array& chol, const Array& cross, const Array& prior, const Array& out,
                  int threads) {
  const Dense<Real> posterior = as_dense<Real>(out, 2);
  const Index C = posterior.cols;  // 1 for variances
  for_solved_blocks<Real>(chol, cross, C, threads, [&](Range rows, const Panels<Real>& solved) {
    const Dense<Real> block = posterior.row_block(rows);
    read(as_matrix(prior, 2).row_block(rows), block);
    if (C == 1) return subtract_squares(solved, block.data);
    const Scratch<Real> explained(C, C);
    for (Index first = 0; first < rows.count; first += C) {
      const Copy<Real> v(solved.matrix().row_block({first, C}));
      symmetric_dots(v, v, explained);
      for (Index c = 0; c < C; ++c) {
        for (Index d = 0; d < C; ++d) block[first + c][d] -= explained[c][d];
      }
    }
  });
}

// grad_cross[n] = −(grad + gradᵀ)[n] U[n], with rows U[n, c] = R⁻ᵀ V[n, c].
template <class Real>
void gp_posterior_backward(const Array& grad, const Array& chol, const Array& cross,
                           const Array& grad_cross, const Array& solved_out, int threads) {
  const Index C = as_matrix(grad, 2).cols.count, M = cross.shape[2];
  if (!M) return;
  for_solved_blocks<Real>(chol, cross, C, threads, [&](Range rows, const Panels<Real>& solved) {
    read(solved.matrix(), as_dense<Real>(solved_out, 2).row_block(rows));
    solve_rows(as_matrix(chol, 1), true, solved);
    const Dense<Real> block = as_dense<Real>(grad_cross, 2).row_block(rows);
    const Copy<Real> weights(as_matrix(grad, 2).row_block(rows));
    if (C == 1) read(solved.matrix(), block);
    for (Index first = 0; first < rows.count; first += C) {
      const Dense<Real> weight = weights.row_block({first, C});
      add_transpose<Real>(-1, weight, weight);
      if (C == 1) {
        const Real scale = weight[0][0];
        for (Index m = 0; m < M; ++m) block[first][m] *= scale;
      } else {
        product<Real>(weight, solved.matrix().row_block({first, C}).transposed(),
                      block.row_block({first, C}), Start::zero);
      }
    }
  });
}

}  // namespace pylla::PYLLA_ISA
