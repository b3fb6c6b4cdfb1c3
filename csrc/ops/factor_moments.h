// For each group, the lower triangle of patches [I, (n, t)] · patchesᵀ, mirrored.
#pragma once

#include "algebra/blocks.h"
#include "algebra/sum.h"
#include "ops/depthwise.h"
#include "ops/lagged_moments.h"

namespace pylla::PYLLA_ISA {

// Adds x xᵀ to the lower triangle of `sums`, and leaves the upper undefined. One packed copy of x
// is both operands, in low tiles, which follow the diagonal closely.
inline void add_moments(const Matrix& x, const Dense<double>& sums) {
  constexpr Index kWidth = kTileCols<double>, kHeight = kWidth % 4 ? 6 : 4;
  static_assert(kWidth % kHeight == 0, "a tile's rows must lie in one panel");
  const Index I = x.rows.count;
  if (I < 8) {  // too few rows for a tile, so vectors run along them
    for (const Range cols : Blocks(I ? x.cols.count : 0, 3072 / (I + 1), kLanes<double>)) {
      const Copy<double> copy(x.col_block(cols));
      add_lower_dots(1.0, copy, copy, sums);
    }
    return;
  }
  const Scratch<double> lower(round_up(I, kHeight), I);
  lower.fill(0);
  for (const Range depth : Blocks(x.cols.count, std::max<Index>(160, 3072 / I), 4)) {
    const Panels<double> panels(x.col_block(depth));
    for (Index j = 0; j < I; j += kWidth) {
      for (Index i = j; i < I; i += kHeight) {
        const double* rows[kHeight];
        unroll<kHeight>([&](int r) { rows[r] = panels.at(i - i % kWidth) + i % kWidth + r; });
        with_vectors<double>(std::min(I, i + kHeight) - j, [&]<int Vectors>() {
          Tile<double, Vectors, kHeight>(rows, kWidth, panels.at(j), {0, depth.count})
              .add_to(lower[i] + j, lower.stride);
        });
      }
    }
  }
  for (Index i = 0; i < I; ++i) add(lower[i], i + 1, sums[i]);
}

// Small moments, of which each thread sums a share of the patches.
inline void sum_lower_moments(const Array& a, const Convolution& convolution,
                              const Dense<double>& moments, int threads) {
  const Index I = convolution.inputs, groups = convolution.groups, N = a.shape[0];
  if (is_depthwise(a, convolution)) {
    const Blocks blocks(groups, kTileCols<double>, kTileCols<double>);
    return SharedSum(moments, N, threads)
        .run(blocks.count(), [&](Index task, Range share, const Dense<double>& sums) {
          Depthwise<double>(a, convolution, blocks[task]).add_moments(share, sums);
        });
  }
  const SharedSum sum(moments, patches_of(a, convolution, {0, N}, 0).cols.count, threads);
  sum.run(groups, [&](Index group, Range share, const Dense<double>& sums) {
    add_moments(patches_of(a, convolution, {0, N}, group).col_block(share),
                sums.row_block({group * I, I}));
  });
}

inline void factor_moments(const Array& a, const Convolution& convolution, const Array& out,
                           int threads) {
  const Index I = convolution.inputs, groups = convolution.groups, N = a.shape[0];
  const Index depth = patches_of(a, convolution, {0, N}, 0).cols.count;
  // Converting an entry costs about 8 multiply-adds, and each of those two in float32.
  threads = threads_for(1.0 * groups * I * (I + 16) * depth, threads);
  const Dense<double> moments = as_dense<double>(out, 2);
  const auto of_group = [I](const Dense<double>& all, Index group) {
    return all.row_block({group * I, I});
  };
  prefer_huge_pages(out);

  if (!is_depthwise(a, convolution) && LaggedMoments::suits(a, convolution)) {
    const SharedSum sum(moments, N, threads);
    const Index channels = a.shape[1] / groups;
    const Blocks blocks(channels, channels, kTileRows, ceil_div(sum.threads_each(), groups));
    sum.run(groups * blocks.count(), [&](Index task, Range share, const Dense<double>& sums) {
      LaggedMoments(a, convolution)
          .add_to(of_group(sums, task % groups), task % groups, share, blocks[task / groups]);
    });
  } else if (I * I > SharedSum::kSmall) {
    for (Index group = 0; group < groups; ++group) {
      const Matrix x = patches_of(a, convolution, {0, N}, group);
      fill_by_blocks(of_group(moments, group), true, true, threads,
                     [&](Range rows, Range cols, Triangle part, const Dense<double>& block) {
                       product<double>(x.row_block(rows), x.row_block(cols),
                                       block.matrix().only(part), Start::zero);
                     });
    }
  } else {
    sum_lower_moments(a, convolution, moments, threads);
    parallel_for(groups, threads, [&](Index group) { mirror(of_group(moments, group)); });
  }
}

}  // namespace pylla::PYLLA_ISA
