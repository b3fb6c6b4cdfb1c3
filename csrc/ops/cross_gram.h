// K[n, c, m, d] = Σ_segments Σ_{t,u} A[(n, t), (m, u)] G[(n, c, t), (m, d, u)], with A = a₁a₂ᵀ and
// G = g₁g₂ᵀ. A block of A is formed first; G's tiles are weighted by it as they finish.
#pragma once

#include <numeric>

#include "algebra/blocks.h"
#include "algebra/small.h"
#include "ops/gram_sides.h"

namespace pylla::PYLLA_ISA {

// Adds a segment with T > 1, by blocks whose positions count as rows and are then summed.
template <class Real>
void add_shared_segment(const Side& first, const Side& second, const Segment& segment,
                        Triangle part, const Dense<Real>& out) {
  const Index T = segment.T;
  // Blocks of whole examples form each entry of A once.
  const auto blocks_of = [T](const Side& side) {
    return Blocks(side.rows.count, 288 / T, side.C() * T <= 288 ? side.C() : 1);
  };
  for (const Range rows : blocks_of(first)) {
    for (const Range cols : blocks_of(second)) {
      if (part == Triangle::lower && cols.first >= rows.end()) break;
      const InputGram<Real> weights(first[rows], second[cols], segment, Triangle::both);
      const Scratch<Real> terms(rows.count * T, cols.count * T);
      product<Real>(first[rows].g(segment), second[cols].g(segment), terms, Start::zero,
                    weights.epilogue());
      for (Index i = 0; i < rows.count; ++i) {
        Real* const sums = terms[i * T];
        for (Index t = 1; t < T; ++t) add(terms[i * T + t], terms.cols, sums);
        Real* const to = out[rows.first + i] + cols.first;
        for (Index j = 0; j < cols.count; ++j) to[j] += std::reduce(sums + j * T, sums + j * T + T);
      }
    }
  }
}

// Adds a wide dense segment of which one side has few rows. Packing the other would cost more
// than the product.
template <class Real>
void add_narrow_segment(const Matrix& g1, const Matrix& g2, const Dense<Real>& out) {
  const bool swapped = g1.rows.count < g2.rows.count;
  const Matrix &many = swapped ? g2 : g1, &few = swapped ? g1 : g2;
  const Scratch<Real> sums(many.rows.count, few.rows.count);
  narrow_product<Real>(many, few, sums);
  for (Index i = 0; i < out.rows; ++i) {
    for (Index j = 0; j < out.cols; ++j) out[i][j] += swapped ? sums[j][i] : sums[i][j];
  }
}

template <class Real>
void cross_gram_block(const Side& first, const Side& second, Segments segments, Triangle part,
                      const Dense<Real>& out) {
  const Matrix sums = out.matrix().only(part);
  Start start = Start::zero;
  for (const Segment& segment : segments) {
    const Matrix g1 = first.g(segment), g2 = second.g(segment);
    const bool narrow = !segment.I && segment.O >= 512 && std::min(out.rows, out.cols) < kManyRows;
    if ((narrow || segment.T > 1) && start == Start::zero) out.fill(0);
    if (narrow) {
      add_narrow_segment(g1, g2, out);
    } else if (segment.T > 1) {
      add_shared_segment(first, second, segment, part, out);
    } else if (segment.I) {
      product<Real>(g1, g2, sums, start, InputGram<Real>(first, second, segment, part).epilogue());
    } else {
      product<Real>(g1, g2, sums, start);
    }
    start = Start::output;
  }
}

template <class Real>
void cross_gram(const Factors& first, const Factors& second, bool symmetric, Segments segments,
                const Array& out, int threads) {
  const Dense<Real> gram = as_dense<Real>(out, 2);
  if (!gram.rows || !gram.cols) return;
  prefer_huge_pages(out);
  const double work = gram_multiply_adds(first, second, segments);
  threads = threads_for(work, threads);
  const bool flat = std::ranges::all_of(segments, [](const Segment& s) { return s.T == 1; });
  const auto fill = [&](const Dense<Real>& sums, Segments some, int team) {
    fill_by_blocks(sums, symmetric, flat, team,
                   [&](Range rows, Range cols, Triangle part, const Dense<Real>& block) {
                     cross_gram_block<Real>({first, rows}, {second, cols}, some, part, block);
                   });
  };

  // Threads that divided a small Gram would each read most of the factors, so they divide the
  // segments, if those are many and even enough.
  const auto is_light = [&](const Segment& s) {
    return 2 * threads * gram_multiply_adds(first, second, {&s, 1}) <= work;
  };
  if (threads == 1 || gram.rows * gram.cols > 1 << 15 || !std::ranges::all_of(segments, is_light)) {
    return fill(gram, segments, threads);
  }
  const Blocks shares(std::ssize(segments), std::ssize(segments), 1, 4 * threads);
  const Scratch<Real> parts(shares.count() * gram.rows, gram.cols);
  parallel_for(shares.count(), threads, [&](Index share) {
    fill(parts.row_block({share * gram.rows, gram.rows}),
         segments.subspan(shares[share].first, shares[share].count), 1);
  });
  gram.fill(0);
  for (Index i = 0; i < parts.rows; ++i) add(parts[i], gram.cols, gram[i % gram.rows]);
}

// Adds what `second` gives to the gradients of `first`, for grad [(n, c), (m, d, u)]:
//     grad_g += (grad ⊙ A) g₂,    grad_a += (Σ_{c,d} grad ⊙ G) a₂.
template <class Real>
void add_gradients(const Dense<Real>& grad, const Side& first, const Side& second,
                   const Segment& segment, Start start, const Dense<Real>& grad_a,
                   const Dense<Real>& grad_g) {
  const Matrix g2 = second.g(segment);
  if (!segment.I) return product<Real>(grad, g2.transposed(), grad_g, start);

  const Index T = segment.T;
  const Scratch<Real> work(grad.rows * T, grad.cols), row_sum(1, grad.cols);
  const Scratch<Real> grad_gram(grad_a.rows, second.examples().count * T);
  product<Real>(first.g(segment), g2, work, Start::zero);
  const InputGram<Real> weights(first, second, segment, Triangle::both);
  first.for_each_example([&](Index n, Range rows) {
    for (Index t = 0; t < T; ++t) {
      Real* const to = grad_gram[n * T + t];
      Real* const sums = second.C() == 1 ? to : row_sum[0];
      const Real* const weight = weights[rows.first * T + t];
      std::fill_n(sums, round_up(grad.cols, kLanes<Real>), 0);
      for (Index i = rows.first; i < rows.end(); ++i) {
        const Real* const incoming = grad[i];
        Real* const row = work[i * T + t];
        for (Index j = 0, end = grad.cols; j < end; j += kLanes<Real>) {
          store(sums + j, load(sums + j) + load(incoming + j) * load(row + j));
          store(row + j, load(incoming + j) * load(weight + j));
        }
      }
      if (second.C() == 1) continue;
      second.for_each_example([&](Index m, Range cols) {
        for (Index u = 0; u < T; ++u) {
          Real sum = 0;
          for (Index j = cols.first; j < cols.end(); ++j) sum += sums[j * T + u];
          to[m * T + u] = sum;
        }
      });
    }
  });
  product<Real>(work, g2.transposed(), grad_g, start);
  product<Real>(grad_gram, second.a(segment).transposed(), grad_a, start);
}

// A task owns one segment of some examples' gradients, so nothing is summed across threads.
template <class Real>
void cross_gram_backward(const Array& grad, const Factors& first, const Factors& second,
                         Segments segments, const Factors& out, int threads) {
  const Matrix incoming = as_matrix(grad, 2);
  const Index N = first.g.shape[0], C = first.g.shape[1];
  prefer_huge_pages(out.g);
  threads = threads_for(2 * gram_multiply_adds(first, second, segments), threads);
  // Dividing the examples makes each thread pack all of `second`, which many segments spare it.
  const Index T_most = std::ranges::max(segments, {}, &Segment::T).T;
  const Blocks blocks(N, 192 / std::max<Index>(C, 1), C * T_most == 1 ? kTileRows : 1,
                      std::ssize(segments) >= 8 * threads ? 1 : threads);

  parallel_for(blocks.count() * std::ssize(segments), threads, [&](Index task) {
    const Segment& segment = segments[task / blocks.count()];
    const Index T = segment.T;
    const Range block = blocks[task % blocks.count()];
    const Blocks col_blocks(C ? incoming.cols.count : 0, 256 / T, T == 1 ? kTileCols<Real> : 1);
    for (Range examples : Blocks(block.count, 288 / std::max<Index>(C * T, 1))) {
      examples.first += block.first;
      const Range rows = examples * C;
      const Scratch<Real> grad_a(examples.count * T, segment.I), grad_g(rows.count * T, segment.O);
      if (!col_blocks.count()) {
        grad_a.fill(0);
        grad_g.fill(0);
      }
      Matrix repeated = incoming.row_block(rows);
      repeated.cols.nest(T, 0);
      for (const Range cols : col_blocks) {
        add_gradients<Real>(Copy<Real>(repeated.col_block(cols * T)), {first, rows}, {second, cols},
                            segment, cols.first ? Start::output : Start::zero, grad_a, grad_g);
      }
      write(grad_a, inputs_of(out, segment).row_block(examples * T));
      write(grad_g, outputs_of(out, segment).row_block(rows * T));
    }
  });
}

}  // namespace pylla::PYLLA_ISA
