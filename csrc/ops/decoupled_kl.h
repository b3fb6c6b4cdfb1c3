// ½ (log|H| + tr H⁻¹ − M) for H = I + inner = RRᵀ. With W = R⁻¹, tr H⁻¹ = ‖W‖².
#pragma once

#include "algebra/small.h"
#include "algebra/triangular.h"

namespace pylla::PYLLA_ISA {

// Calls body(cols, columns) on blocks of W's columns. They are zero above the diagonal, so each
// block holds only the rows from cols.first on.
template <class Real, class Body>
void for_inverse_blocks(const Matrix& chol, int threads, const Body& body) {
  const Index M = chol.rows.count;
  const Blocks blocks(M, std::clamp<Index>(M / 16, 16, 128), kTileCols<Real>);
  parallel_for(blocks.count(), threads_for(1.0 * M * M * M / 6, threads), [&](Index task) {
    const Range cols = blocks[task], rest{cols.first, M - cols.first};
    const Panels<Real> columns(cols.count, rest.count);
    columns.clear();
    for (Index j = 0; j < cols.count; ++j) {
      columns.at(j - j % kTileCols<Real>, j)[j % kTileCols<Real>] = 1;
    }
    solve(chol.block(rest, rest), columns);
    body(cols, columns);
  });
}

template <class Real>
void decoupled_kl(const Array& inner, const Array& kl, const Array& chol, int threads) {
  const Dense<Real> r = as_dense<Real>(chol, 1);
  const Index M = r.rows;
  read(as_matrix(inner, 1), r);
  for (Index i = 0; i < M; ++i) r[i][i] += 1;
  cholesky_in_place<Real>(chol, threads);

  const Buffer<Real> shortfall(M);  // 1 − H⁻¹[i, i]
  std::fill_n(shortfall.data(), M, 1);
  for_inverse_blocks<Real>(r, threads, [&](Range cols, const Panels<Real>& columns) {
    subtract_squares(columns, &shortfall[cols.first]);
  });
  double sum = 0;
  for (Index i = 0; i < M; ++i) sum += std::log(double{r[i][i]}) - 0.5 * shortfall[i];
  *static_cast<Real*>(kl.data) = static_cast<Real>(sum);
}

// The gradient is Wᵀ S W, where S is symmetric and its lower triangle is that of
//     ½ (grad_kl (I − WWᵀ) + Rᵀ tril(grad_chol)).
// With L that triangle, its diagonal halved, S = L + Lᵀ, and the gradient is Z + Zᵀ for
// Z = Wᵀ (L W). Every factor is triangular, so the whole takes M³ multiply-adds.
template <class Real>
void decoupled_kl_backward(const Array& grad_kl, const Array& grad_chol, const Array& chol,
                           const Array& out, int threads) {
  using enum Triangle;
  const Dense<Real> result = as_dense<Real>(out, 1);
  const Index M = result.rows;
  const Real weight = *static_cast<const Real*>(grad_kl.data);
  const Copy<Real> r(as_matrix(chol, 1)), work(as_matrix(grad_chol, 1));
  const Scratch<Real> l(M, M);
  const auto triangle = [](const Dense<Real>& square) { return square.matrix().only(lower); };

  clear_upper(r);
  clear_upper(work);
  parallel_product<Real>(triangle(r).transposed(), triangle(work).transposed(), triangle(l),
                         Start::zero, threads);

  const Dense<Real> w = work;
  for_inverse_blocks<Real>(r, threads, [&](Range cols, const Panels<Real>& columns) {
    read(columns.matrix().transposed(), w.block({cols.first, columns.depth}, cols));
  });
  const auto subtract_weighted = [weight](auto sum, auto x, Index, Index) {
    return sum - weight * x;
  };
  parallel_product<Real>(triangle(w), triangle(w), triangle(l), Start::output, threads,
                         subtract_weighted);
  for (Index i = 0; i < M; ++i) l[i][i] = (l[i][i] + weight) / 2;  // l is now 2L
  clear_upper(l);

  const Dense<Real> lw = r;
  parallel_product<Real>(triangle(l), triangle(w).transposed(), triangle(lw), Start::zero, threads);
  parallel_product<Real>(triangle(w).transposed(), triangle(lw).transposed(), result, Start::zero,
                         threads);
  add_transpose<Real>(0.5, result, result);
}

}  // namespace pylla::PYLLA_ISA
