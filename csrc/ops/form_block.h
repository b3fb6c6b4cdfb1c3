// For each example and group, J [(c, o), I] = g [(c, o), T] · patches [I, T]ᵀ, and its gradients.
#pragma once

#include "ops/depthwise.h"
#include "ops/filtered_block.h"

namespace pylla::PYLLA_ISA {

// Calls body(group, part) for parts of [0, size) that cover every group of every example. A group
// is divided only when there are too few to keep the threads busy.
template <class Body>
void for_each_group(const Convolution& convolution, const Array& g, Index size, Index grain,
                    int threads, const Body& body) {
  const Index groups = g.shape[0] * convolution.groups;
  if (!groups) return;
  threads = threads_for(block_multiply_adds(g, convolution), threads);
  const Blocks parts(size, size, grain, groups < 4 * threads ? threads : 1);
  const Index total = groups * parts.count();
  const Blocks tasks(total, total / (16 * threads));
  parallel_for(tasks.count(), threads, [&](Index task) {
    for (Index at = tasks[task].first; at < tasks[task].end(); ++at) {
      const Index group = at / parts.count();
      body(Group{convolution, group / convolution.groups, group % convolution.groups},
           parts[at % parts.count()]);
    }
  });
}

template <class Real, int K>
void form_filtered_blocks(const Array& a, const Array& g, const Convolution& convolution,
                          const Array& out, int threads) {
  const Index rows = g.shape[1] * g.shape[2];
  const auto body = [&](const Group& group, Range part) {
    const Dense<Real> block = as_dense<Real>(out, 3).row_block({group.n * rows, rows});
    for (const Range channels : Blocks(a.shape[1], 128, 16)) {
      const auto put = [&](Range panel, const Dense<Real>& transposed) {
        const Dense<Real> to =
            block.block({part.first + panel.first, panel.count}, channels * (K * K));
        read(transposed.matrix().transposed(), to);
      };
      FilteredBlock<Real, K>(a, convolution, channels)
          .for_each_panel(group.n, group.rows(g).row_block(part), put);
    }
  };
  for_each_group(convolution, g, rows, kTileCols<Real>, threads, body);
}

template <class Real>
void form_depthwise_blocks(const Array& a, const Array& g, const Convolution& convolution,
                           const Array& out, int threads) {
  const Index C = g.shape[1], O = g.shape[2], each = O / convolution.groups;
  const Dense<Real> blocks = as_dense<Real>(out, 3);
  const Blocks parts(convolution.groups, kTileCols<Real>, kTileCols<Real>);
  threads = threads_for(block_multiply_adds(g, convolution), threads);
  parallel_for(g.shape[0] * parts.count(), threads, [&](Index task) {
    const Index n = task / parts.count();
    const Range groups = parts[task % parts.count()];
    const auto put = [&](Index c, Index o, const Dense<Real>& transposed) {
      Real* const first = blocks[(n * C + c) * O + groups.first * each + o];
      read(transposed.matrix().transposed(),
           Dense<Real>{first, groups.count, blocks.cols, each * blocks.cols});
    };
    Depthwise<Real>(a, convolution, groups).for_each_block(n, g, put);
  });
}

template <class Real>
void form_block(const Array& a, const Array& g, const Convolution& convolution, const Array& out,
                int threads) {
  prefer_huge_pages(out);
  if (is_depthwise(a, convolution, g.shape[2] / convolution.groups)) {
    return form_depthwise_blocks<Real>(a, g, convolution, out, threads);
  }
  if (const int K = filtered_kernel(convolution, g)) {
    const auto form = K == 3 ? form_filtered_blocks<Real, 3> : form_filtered_blocks<Real, 5>;
    return form(a, g, convolution, out, threads);
  }
  const auto body = [&](const Group& group, Range inputs) {
    multiply_patches<Real>(group.rows(g), group.patches(a).row_block(inputs),
                           group.rows(out).col_block(inputs));
  };
  for_each_group(convolution, g, convolution.inputs, kTileCols<Real>, threads, body);
}

// grad_g = grad · patches.
template <class Real>
void form_block_grad_g(const Array& grad, const Array& a, const Convolution& convolution,
                       const Array& out, int threads) {
  const auto body = [&](const Group& group, Range positions) {
    product<Real>(group.rows(grad), group.patches(a).transposed().row_block(positions),
                  group.rows(out).col_block(positions), Start::zero);
  };
  const Index T = Axis(out, 3, out.ndim).count;
  for_each_group(convolution, out, T, kTileCols<Real>, threads, body);
}

// The patches' gradient gradᵀ · g, added block by block into the pixels that they cover. Patches
// overlap within a channel only, so tasks own whole channels.
template <class Real>
void form_block_grad_a(const Array& grad, const Array& g, const Convolution& convolution,
                       const Array& out, int threads) {
  const Index channels = out.shape[1] / convolution.groups;
  const auto body = [&](const Group& group, Range part) {
    const Index first = group.n * out.shape[1] + group.index * channels + part.first;
    as_dense<Real>(out, 2).row_block({first, part.count}).fill(0);
    const Range inputs = part * (grad.shape[3] / channels);
    const Matrix left = group.rows(grad).transposed().row_block(inputs);
    const Matrix right = group.rows(g).transposed();
    const Matrix patches = group.patches(out).row_block(inputs);
    for (const Range cols : Blocks(patches.cols.count, 256, kTileCols<Real>)) {
      for (const Range rows : Blocks(inputs.count, 192, kTileRows)) {
        const Scratch<Real> block(rows.count, cols.count);
        product<Real>(left.row_block(rows), right.row_block(cols), block, Start::zero);
        scatter_add(block, patches.block(rows, cols));
      }
    }
  };
  for_each_group(convolution, g, channels, 1, threads, body);
}

}  // namespace pylla::PYLLA_ISA
