// Σ_{n,c} J², with J [(c, o), I] = g [(c, o), T] · patches [I, T]ᵀ for each example and group.
#pragma once

#include "algebra/sum.h"
#include "ops/depthwise.h"
#include "ops/filtered_block.h"

namespace pylla::PYLLA_ISA {

// squares += (g · patchesᵀ)². Where the positions are one block of the depth, tiles are squared in
// their registers.
template <class Real>
void add_squares(const Matrix& g, const Matrix& patches, const Dense<Real>& squares) {
  if (g.cols.count <= kDepthBlock<Real> && !is_narrow(g, patches)) {
    const auto add_square = [](auto out, auto sums, Index, Index) { return out + sums * sums; };
    return product<Real>(g, patches, squares, Start::output, add_square);
  }
  const Scratch<Real> block(squares.rows, squares.cols);
  multiply_patches<Real>(g, patches, block);
  for (Index i = 0; i < block.rows; ++i) {
    for (Index j = 0; j < block.cols; j += kLanes<Real>) {
      store(squares[i] + j, load(squares[i] + j) + load(block[i] + j) * load(block[i] + j));
    }
  }
}

// sums [outputs, (channel, tap)] += the squares of these examples' blocks.
template <class Real, int K>
void add_filtered_squares(const Array& a, const Array& g, const Convolution& convolution,
                          Range examples, Range outputs, Range channels,
                          const Dense<double>& sums) {
  const FilteredBlock<Real, K> blocks(a, convolution, channels);
  // A panel of rows (c, o) lands at its first o, and what overhangs is wrapped round at the end.
  const Index overhang = outputs.count % kTileCols<Real> ? kTileCols<Real> : 0;
  const Scratch<Real> squares(sums.cols, outputs.count + overhang);
  const auto add_panel = [&](Range rows, const Dense<Real> block) {
    Real* to = squares.data + rows.first % outputs.count;
    for (Index i = 0, stride = squares.stride; i < block.rows; ++i, to += stride) {
      unroll<kTileVectors>([&](int v) {
        const Vector<Real> x = load(block[i] + v * kLanes<Real>);
        store(to + v * kLanes<Real>, load(to + v * kLanes<Real>) + x * x);
      });
    }
  };
  for (const Range few : Blocks(examples.count, 256 / g.shape[1])) {
    squares.fill(0);
    for (Index n = examples.first + few.first; n < examples.first + few.end(); ++n) {
      blocks.for_each_panel(n, Group{convolution, n, 0}.rows(g, outputs), add_panel);
    }
    for (const Range part : Blocks(squares.cols, 16)) {
      const Copy<double> wide(squares.matrix().transposed().row_block(part));
      for (Index j = 0; j < part.count; ++j) {
        add(wide[j], wide.cols, sums[(part.first + j) % outputs.count]);
      }
    }
  }
}

template <class Real, int K>
void sum_filtered_squares(const Array& a, const Array& g, const Convolution& convolution,
                          const SharedSum& sum) {
  const Blocks channel_blocks(a.shape[1], 64, 16);
  const Blocks output_blocks(g.shape[2], 128, kTileCols<Real>,
                             ceil_div(sum.threads_each(), channel_blocks.count()));
  const auto add_block = [&](Index task, Range share, const Dense<double>& sums) {
    const Range outputs = output_blocks[task / channel_blocks.count()];
    const Range channels = channel_blocks[task % channel_blocks.count()];
    add_filtered_squares<Real, K>(a, g, convolution, share, outputs, channels,
                                  sums.block(outputs, channels * (K * K)));
  };
  sum.run(output_blocks.count() * channel_blocks.count(), add_block);
}

template <class Real>
void sum_depthwise_squares(const Array& a, const Array& g, const Convolution& convolution,
                           const SharedSum& sum) {
  const Index each = g.shape[2] / convolution.groups;
  const Blocks parts(convolution.groups, kTileCols<Real>, kTileCols<Real>);
  sum.run(parts.count(), [&](Index task, Range share, const Dense<double>& sums) {
    const Range groups = parts[task];
    const Depthwise<Real> blocks(a, convolution, groups);
    const auto add_block = [&](Index, Index o, const Dense<Real>& block) {
      for (Index group = 0; group < groups.count; ++group) {
        double* const row = sums[(groups.first + group) * each + o];
        for (Index k = 0; k < block.rows; ++k) row[k] += block[k][group] * block[k][group];
      }
    };
    for (Index n = share.first; n < share.end(); ++n) blocks.for_each_block(n, g, add_block);
  });
}

template <class Real>
void squared_sum(const Array& a, const Array& g, const Convolution& convolution, const Array& out,
                 int threads) {
  const Index C = g.shape[1], O = g.shape[2] / convolution.groups, I = convolution.inputs;
  threads = threads_for(block_multiply_adds(g, convolution), threads);
  prefer_huge_pages(out);
  const SharedSum sum(as_dense<double>(out, 1), g.shape[0], threads);
  if (is_depthwise(a, convolution, O)) return sum_depthwise_squares<Real>(a, g, convolution, sum);
  if (const int K = filtered_kernel(convolution, g)) {
    const auto run = K == 3 ? sum_filtered_squares<Real, 3> : sum_filtered_squares<Real, 5>;
    return run(a, g, convolution, sum);
  }

  // A block of squares stays in the level-2 cache, and takes so few examples that Real is enough.
  constexpr Index kRows = 288, kCols = 1536 / sizeof(Real), kExamples = 64;
  const Blocks output_blocks(O, kRows, kTileRows);
  const Blocks input_blocks(I, kCols, kTileCols<Real>, sum.threads_each());
  const Index blocks = output_blocks.count() * input_blocks.count();

  sum.run(convolution.groups * blocks, [&](Index task, Range share, const Dense<double>& sums) {
    const Index index = task / blocks;
    const Range outputs = output_blocks[task % blocks / input_blocks.count()];
    const Range inputs = input_blocks[task % input_blocks.count()];
    for (const Range rows : Blocks(C * outputs.count, kRows, kTileRows)) {
      const Scratch<Real> squares(rows.count, inputs.count);
      for (const Range examples : Blocks(share.count, kExamples)) {
        squares.fill(0);
        for (Index n = examples.first; n < examples.end(); ++n) {
          const Group group{convolution, share.first + n, index};
          add_squares(group.rows(g, outputs).row_block(rows), group.patches(a).row_block(inputs),
                      squares);
        }
        for (Index i = 0; i < rows.count; ++i) {
          const Index o = index * O + outputs.first + (rows.first + i) % outputs.count;
          for (Index j = 0; j < inputs.count; ++j) sums[o][inputs.first + j] += squares[i][j];
        }
      }
    }
  });
}

}  // namespace pylla::PYLLA_ISA
