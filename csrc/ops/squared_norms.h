// out[n, c] = ‖J[n, c]‖²: the block's squares with unit weights, or Σ_{t,u} A[t, u] G_c[t, u] for
// the Grams A of the patches and G_c of g[n, c] over the positions.
#pragma once

#include "ops/weighted_squares.h"

namespace pylla::PYLLA_ISA {

// out = x[rows] · x[cols]ᵀ for x [T, depth]. Of a diagonal block, only the lower triangle and the
// rest of its last vector in each row.
template <class Real>
void compute_gram_block(const Matrix& x, Range rows, Range cols, const Dense<Real>& out) {
  if (x.rows.count < kManyRows) {
    const Copy<Real> copy(x);
    out.fill(0);
    return add_lower_dots<Real>(1, copy, copy, out);
  }
  const Triangle part = rows.first == cols.first ? Triangle::lower : Triangle::both;
  product<Real>(x.row_block(rows), x.row_block(cols), out.matrix().only(part), Start::zero);
}

// sums[c] += the terms of one block (rows, cols) of the Grams' lower triangle, and of its
// transpose.
template <class Real>
void add_gram_products(const Array& a, const Array& g, const Group& group, Range rows, Range cols,
                       double* sums) {
  const Index O = g.shape[2] / group.convolution.groups;
  const bool is_diagonal = rows.first == cols.first;
  const Scratch<Real> input_gram(rows.count, cols.count), output_gram(rows.count, cols.count);
  compute_gram_block(group.patches(a).transposed(), rows, cols, input_gram);
  if (is_diagonal) {
    clear_upper(input_gram);
    for (Index t = 0; t < rows.count; ++t) input_gram[t][t] /= 2;
  }
  for (Index c = 0; c < g.shape[1]; ++c) {
    compute_gram_block(group.rows(g).row_block({c * O, O}).transposed(), rows, cols, output_gram);
    double sum = 0;
    for (Index t = 0; t < rows.count; ++t) {
      sum += dot(input_gram[t], output_gram[t], is_diagonal ? t + 1 : cols.count);
    }
    sums[c] += 2 * sum;
  }
}

template <class Real>
void reduce_grams(const Array& a, const Array& g, const Convolution& convolution, const Array& out,
                  int threads) {
  const Blocks blocks(Axis(g, 3, g.ndim).count, 1536 / sizeof(Real), kTileCols<Real>);
  const Index pair_count = blocks.count() * (blocks.count() + 1) / 2;
  const auto add_part = [&](Index part, Range examples, const Dense<double>& sums) {
    Index row = 0, col = part % pair_count;
    while (col > row) col -= ++row;
    for (Index n = examples.first; n < examples.end(); ++n) {
      add_gram_products<Real>(a, g, {convolution, n, part / pair_count}, blocks[row], blocks[col],
                              sums[n]);
    }
  };
  sum_example_parts(out, convolution.groups * pair_count, threads, add_part);
  // Terms that cancel can leave a sum below zero. The comparison keeps NaN.
  Real* const squares = static_cast<Real*>(out.data);
  std::replace_if(squares, squares + Axis(out, 0, 2).count, [](Real x) { return x < 0; }, 0);
}

// With one position and one group the Grams are ‖a[n]‖² and ‖g[n, c]‖², taken for many n at a time.
template <class Real>
void multiply_factor_norms(const Array& a, const Array& g, const Convolution& convolution,
                           const Array& out, int threads) {
  const Index C = g.shape[1], width = convolution.inputs + C * g.shape[2];
  threads = threads_for(8.0 * g.shape[0] * width, threads);
  const Blocks blocks(g.shape[0], (16 << 10) / ((width + 1) * sizeof(Real)), 1, threads);
  parallel_for(blocks.count(), threads, [&](Index task) {
    const Range examples = blocks[task];
    const Copy<Real> inputs(patches_of(a, convolution, examples, 0).transposed());
    const Copy<Real> outputs(as_matrix(g, 2).row_block(examples * C));
    Real* const squares = static_cast<Real*>(out.data) + examples.first * C;
    for (Index n = 0; n < examples.count; ++n) {
      const Real input_square = dot(inputs[n], inputs[n], inputs.cols);
      for (Index row = n * C; row < (n + 1) * C; ++row) {
        squares[row] = input_square * dot(outputs[row], outputs[row], outputs.cols);
      }
    }
  });
}

// `use_grams` compares the Grams with direct products. Minimal filtering may still be cheaper.
template <class Real>
void squared_norms(const Array& a, const Array& g, const Convolution& convolution, bool use_grams,
                   const Array& out, int threads) {
  const Index T = Axis(g, 3, g.ndim).count, row_count = g.shape[1] * g.shape[2];
  if (T == 1 && convolution.groups == 1) {
    return multiply_factor_norms<Real>(a, g, convolution, out, threads);
  }
  // Packing, storing and reducing an output's Gram costs about 32 more steps of the depth.
  const Index depth = convolution.groups * convolution.inputs + row_count + 32 * g.shape[1];
  const double gram_cost = 0.5 * T * (T + kTileCols<Real>)*depth;
  if (use_grams && !(filtered_kernel(convolution, g) &&
                     row_count * count_filtered_multiply_adds(convolution) < gram_cost)) {
    return reduce_grams<Real>(a, g, convolution, out, threads_for(g.shape[0] * gram_cost, threads));
  }
  Real one = 1;
  const Array weights{&one, kDtype<Real>, 2, {g.shape[2], convolution.inputs}, {0, 0}};
  weighted_squares<Real>(a, g, weights, convolution, out, threads);
}

}  // namespace pylla::PYLLA_ISA
