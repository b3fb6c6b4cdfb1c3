// out[n, c] = Σ_{o,i} weights[o, i] J[n, c, o, i]². Each route of form_block yields J in parts that
// fit the registers or the cache, and they are reduced there.
#pragma once

#include "algebra/sum.h"
#include "ops/depthwise.h"
#include "ops/filtered_block.h"

namespace pylla::PYLLA_ISA {

// out [N, C] = the sum of `part_count` parts, in float64 and in a fixed order.
// add_part(part, examples, sums) adds one part of these examples' results to sums [N, C].
template <class Body>
void sum_example_parts(const Array& out, Index part_count, int threads, const Body& add_part) {
  const Scratch<double> totals(out.shape[0], out.shape[1]);
  if (!totals.rows || !totals.cols) return;
  const Blocks examples(totals.rows, totals.rows, 1, threads);
  const auto add_parts = [&](Index task, Range parts, const Dense<double>& sums) {
    for (Index part = parts.first; part < parts.end(); ++part) add_part(part, examples[task], sums);
  };
  SharedSum(totals, part_count, threads).run(examples.count(), add_parts);
  write<double>(totals, as_matrix(out, 1));
}

// How many parts each example needs so that every thread has a task.
inline Index count_parts_per_example(const Array& g, int threads) {
  return ceil_div(threads, std::max<Index>(g.shape[0], 1));
}

// A block of the weights, with rows padded by zeros. A broadcast row is copied only once.
template <class Real>
class WeightBlock {
 public:
  explicit WeightBlock(const Matrix& from)
      : is_broadcast_(from.rows.count && from.rows.is_flat() && from.rows.stride() == 0),
        copy_(is_broadcast_ ? from.row_block({0, 1}) : from) {}

  const Real* operator[](Index row) const { return copy_[is_broadcast_ ? 0 : row]; }

 private:
  bool is_broadcast_;
  Copy<Real> copy_;
};

// Σ_k weights[k] x[k]², for rows that are padded to whole vectors.
template <class Real>
Real sum_weighted_row(const Real* x, const Real* weights, Index count) {
  Vector<Real> sum{};
  for (Index k = 0; k < count; k += kLanes<Real>) {
    sum += load(weights + k) * load(x + k) * load(x + k);
  }
  return sum_lanes<Real>(sum);
}

// sums[r] += row r of one tile of J, squared in its registers and weighted by weights[r][column..].
template <class Real, int Vectors>
[[gnu::noinline]] void reduce_tile(const Real* const* rows, Index step, const Real* panel,
                                   Index depth, const Real* const* weights, Index column,
                                   Vector<Real>* sums) {
  unroll<kTileRows>([&](int r) { __builtin_prefetch(weights[r] + column); });
  const Tile<Real, Vectors> tile(rows, step, panel, {0, depth});
  unroll<kTileRows>([&](int r) {
    Vector<Real> sum = sums[r];
    unroll<Vectors>([&](int v) {
      sum += load(weights[r] + column + v * kLanes<Real>) * tile.sums[r][v] * tile.sums[r][v];
    });
    sums[r] = sum;
  });
}

// sums[c] += the weighted squares of g [(c, o), T] · patchesᵀ, for a depth T of one cache block.
template <class Real>
void reduce_in_registers(const Matrix& g, const Matrix& patches, const WeightBlock<Real>& weights,
                         Index output_count, double* sums) {
  const Panels<Real> panels(patches);
  for (const Range rows : Blocks(g.rows.count, kRowBlock, kTileRows)) {
    const Rows<Real> strips(g.row_block(rows));
    Index c = rows.first / output_count, o = rows.first % output_count;
    for (Index i = 0; i < rows.count; i += kTileRows) {
      const Real* weight_rows[kTileRows];
      Index cotangents[kTileRows];
      for (Index r = 0; r < kTileRows; ++r) {
        weight_rows[r] = weights[o], cotangents[r] = c;
        if (++o == output_count) o = 0, ++c;
      }
      Vector<Real> row_sums[kTileRows] = {};
      for (Index j = 0; j < panels.count; j += kTileCols<Real>) {
        with_vectors<Real>(panels.width(j), [&]<int Vectors>() {
          reduce_tile<Real, Vectors>(strips.at(i), strips.step, panels.at(j), panels.depth,
                                     weight_rows, j, row_sums);
        });
      }
      for (Index r = 0; r < std::min(kTileRows, rows.count - i); ++r) {
        sums[cotangents[r]] += sum_lanes<Real>(row_sums[r]);
      }
    }
  }
}

// The same for any depth, through a block of J in the cache.
template <class Real>
void reduce_in_cache(const Matrix& g, const Matrix& patches, const WeightBlock<Real>& weights,
                     Index output_count, double* sums) {
  for (const Range rows : Blocks(g.rows.count, 384, kTileRows)) {
    const Scratch<Real> block(rows.count, patches.rows.count);
    multiply_patches<Real>(g.row_block(rows), patches, block);
    for (Index i = rows.first; i < rows.end(); ++i) {
      sums[i / output_count] +=
          sum_weighted_row(block[i - rows.first], weights[i % output_count], block.cols);
    }
  }
}

template <class Real>
void reduce_direct_blocks(const Array& a, const Array& g, const Matrix& weights,
                          const Convolution& convolution, const Array& out, int threads) {
  const Index O = g.shape[2] / convolution.groups, T = Axis(g, 3, g.ndim).count;
  const bool fits_registers = T <= kDepthBlock<Real>;
  const Index max_inputs =
      fits_registers ? kPanelsBytes / (std::max<Index>(T, 96) * sizeof(Real)) : 1792 / sizeof(Real);
  const Blocks output_blocks(O, 768, kTileRows);
  const Blocks input_blocks(convolution.inputs, max_inputs, kTileCols<Real>,
                            count_parts_per_example(g, threads));
  const Index block_count = output_blocks.count() * input_blocks.count();
  const auto add_part = [&](Index part, Range examples, const Dense<double>& sums) {
    const Index index = part / block_count;
    const Range outputs = output_blocks[part % block_count / input_blocks.count()];
    const Range inputs = input_blocks[part % input_blocks.count()];
    const WeightBlock<Real> block(
        weights.block({index * O + outputs.first, outputs.count}, inputs));
    for (Index n = examples.first; n < examples.end(); ++n) {
      const Group group{convolution, n, index};
      const Matrix rows = group.rows(g, outputs), patches = group.patches(a).row_block(inputs);
      const auto reduce = fits_registers && !is_narrow(rows, patches) ? reduce_in_registers<Real>
                                                                      : reduce_in_cache<Real>;
      reduce(rows, patches, block, outputs.count, sums[n]);
    }
  };
  sum_example_parts(out, convolution.groups * block_count, threads, add_part);
}

template <class Real, int K>
void reduce_filtered_blocks(const Array& a, const Array& g, const Matrix& weights,
                            const Convolution& convolution, const Array& out, int threads) {
  constexpr Index kWidth = kTileCols<Real>;
  const Blocks channel_blocks(a.shape[1], 128, 16);
  const Blocks output_blocks(
      g.shape[2], 128, kWidth,
      ceil_div(count_parts_per_example(g, threads), std::max<Index>(channel_blocks.count(), 1)));
  const auto add_part = [&](Index part, Range examples, const Dense<double>& sums) {
    const Range outputs = output_blocks[part / channel_blocks.count()];
    const Range channels = channel_blocks[part % channel_blocks.count()];
    // A panel of rows (c, o) may start at any o, so the columns repeat for one more panel.
    const Index stride = weights.rows.stride(), width = outputs.count + kWidth;
    Matrix transposed = weights.shifted(outputs.first * stride).transposed();
    transposed.cols = Axis(ceil_div(width, outputs.count), 0).nest(outputs.count, stride);
    const WeightBlock<Real> block_weights(transposed.block(channels * (K * K), {0, width}));
    const FilteredBlock<Real, K> blocks(a, convolution, channels);
    for (Index n = examples.first; n < examples.end(); ++n) {
      const auto add_panel = [&](Range rows, const Dense<Real> block) {
        Index c = rows.first / outputs.count, o = rows.first % outputs.count;
        // One accumulator for each column of the kernel, so that the additions overlap.
        Vector<Real> partial[K][kTileVectors] = {};
        for (Index i = 0; i < block.rows; i += K) {
          unroll<K>([&](int k) {
            unroll<kTileVectors>([&](int v) {
              const Vector<Real> x = load(block[i + k] + v * kLanes<Real>);
              partial[k][v] += load(block_weights[i + k] + o + v * kLanes<Real>) * x * x;
            });
          });
        }
        Real row_sums[kWidth];
        unroll<kTileVectors>([&](int v) {
          unroll<K - 1>([&](int k) { partial[0][v] += partial[k + 1][v]; });
          store(row_sums + v * kLanes<Real>, partial[0][v]);
        });
        for (Index j = 0; j < rows.count; ++j) {
          sums[n][c] += row_sums[j];
          if (++o == outputs.count) o = 0, ++c;
        }
      };
      blocks.for_each_panel(n, Group{convolution, n, 0}.rows(g, outputs), add_panel);
    }
  };
  sum_example_parts(out, output_blocks.count() * channel_blocks.count(), threads, add_part);
}

template <class Real>
void reduce_depthwise_blocks(const Array& a, const Array& g, const Matrix& weights,
                             const Convolution& convolution, const Array& out, int threads) {
  const Index O = g.shape[2] / convolution.groups, I = convolution.inputs;
  const Blocks group_blocks(convolution.groups, kTileCols<Real>, kTileCols<Real>);
  const auto add_part = [&](Index part, Range examples, const Dense<double>& sums) {
    const Range groups = group_blocks[part];
    const Index stride = weights.rows.stride();
    const WeightBlock<Real> block_weights(  // [(o, tap), group]
        {weights.data, weights.dtype, Axis(O, stride).nest(I, weights.cols.stride()),
         Axis(convolution.groups, O * stride)[groups]});
    const Depthwise<Real> blocks(a, convolution, groups);
    for (Index n = examples.first; n < examples.end(); ++n) {
      blocks.for_each_block(n, g, [&](Index c, Index o, const Dense<Real>& block) {
        for (Index k = 0; k < I; ++k) {
          sums[n][c] += sum_weighted_row(block[k], block_weights[o * I + k], groups.count);
        }
      });
    }
  };
  sum_example_parts(out, group_blocks.count(), threads, add_part);
}

template <class Real>
void weighted_squares(const Array& a, const Array& g, const Array& weights,
                      const Convolution& convolution, const Array& out, int threads) {
  auto reduce = reduce_direct_blocks<Real>;
  if (is_depthwise(a, convolution, g.shape[2] / convolution.groups)) {
    reduce = reduce_depthwise_blocks<Real>;
  } else if (const int K = filtered_kernel(convolution, g)) {
    reduce = K == 3 ? reduce_filtered_blocks<Real, 3> : reduce_filtered_blocks<Real, 5>;
  }
  reduce(a, g, as_matrix(weights, 1), convolution, out,
         threads_for(block_multiply_adds(g, convolution), threads));
}

}  // namespace pylla::PYLLA_ISA
