// Between two segments, H[(o, i), (p, j)] = Σ_{n,c} g₁[o] a₁[i] g₂[p] a₂[j]. Pairing the four
// factors makes that one product, in either of two ways:
//
//     by kind      Σ_n (Σ_c g₁[o] g₂[p]) (a₁[i] a₂[j])
//     by segment   Σ_{n,c} (g₁[o] a₁[i]) (g₂[p] a₂[j])
//
// The first is C times shallower, and between a segment and itself needs only p ≤ o and j ≤ i, a
// quarter of the block. The second serves where there are too few pairs of one kind to fill a tile.
#pragma once

#include <vector>

#include "algebra/pairs.h"
#include "ops/segments.h"

namespace pylla::PYLLA_ISA {

// A segment with T = 1, and its first row in H. A dense segment has one input, which is 1.
struct Layer {
  const Factors& factors;
  const Segment& segment;
  Index start;

  Index I() const { return std::max<Index>(segment.I, 1); }

  // a [I, (n, c)], the same for each of `repeats` c.
  Matrix inputs(Index repeats) const {
    static double one = 1;
    Matrix a = segment.I ? inputs_of(factors, segment).transposed()
                         : Matrix{&one, Dtype::float64, Axis(), Axis(factors.a.shape[0], 0)};
    a.cols.nest(repeats, 0);
    return a;
  }
  // g [O, (n, c)].
  Matrix outputs() const { return outputs_of(factors, segment).transposed(); }
  // g [(o, c), N].
  Matrix outputs_by_example() const {
    const Array& g = factors.g;
    const Axis rows = Axis(segment.O, g.strides[2]).nest(g.shape[1], g.strides[1]);
    return Matrix{g.data, g.dtype, rows, Axis(g, 0, 1)}.shifted(segment.g_start * g.strides[2]);
  }
};

// The block of H between two layers, as a product of pairs.
class LayerProduct {
 public:
  LayerProduct(const Layer& first, const Layer& second) : first_(first), second_(second) {
    const Index C = first.factors.g.shape[1];
    const bool diagonal = first.start == second.start;
    outer_ = {first.outputs_by_example(), second.outputs_by_example(), C, diagonal};
    inner_ = {first.inputs(1), second.inputs(1), 1, diagonal};
    by_kind_ = cost(outer_.count(), inner_.count()) + kForming * C * outer_.count() <
               cost(first.segment.size(), second.segment.size()) * C / (diagonal ? 2 : 1);
    if (!by_kind_) {
      outer_ = {first.outputs(), first.inputs(C)};
      inner_ = {second.outputs(), second.inputs(C)};
    }
    part_ = diagonal && !by_kind_ ? Triangle::lower : Triangle::both;
    // The left is formed again for each block of the right, so it is the long, cheap operand.
    outer_is_left_ = outer_.count() >= inner_.count() * outer_.C;
  }

  const Pairs& left() const { return outer_is_left_ ? outer_ : inner_; }
  const Pairs& right() const { return outer_is_left_ ? inner_ : outer_; }
  Index depth() const { return outer_.x.cols.count; }
  // The first row of the product that these columns need.
  Index top(Range cols) const { return part_ == Triangle::lower ? cols.first : 0; }

  // Computes a block of the product, and writes each entry to all of its places in H.
  void run(Range rows, Range cols, const Dense<double> H) const {
    const Scratch<double> sums(rows.count, cols.count);
    pairs_product(left(), rows, right(), cols, part_, sums);

    const Range outer = outer_is_left_ ? rows : cols, inner = outer_is_left_ ? cols : rows;
    const Index outer_step = outer_is_left_ ? sums.stride : 1;
    const Index inner_step = outer_is_left_ ? 1 : sums.stride;
    const auto put = [H](Index row, Index col, double sum) { H[row][col] = H[col][row] = sum; };
    outer_.for_each(outer, [&](Index k, Index o, Index p) {
      const double* const line = sums.data + k * outer_step;
      if (by_kind_) {
        const Index row = first_.start + o * first_.I(), col = second_.start + p * second_.I();
        return inner_.for_each(inner, [&](Index l, Index i, Index j) {
          put(row + i, col + j, line[l * inner_step]);
          if (inner_.symmetric) put(row + j, col + i, line[l * inner_step]);
        });
      }
      const Index row = first_.start + outer.first + k, col = second_.start + inner.first;
      for (Index l = 0; l < inner.count && (part_ == Triangle::both || col + l <= row); ++l) {
        put(row, col + l, line[l * inner_step]);
      }
    });
  }

 private:
  // Forming an entry of an operand costs about as much as this many multiply-adds.
  static constexpr double kForming = 8;
  static double cost(Index rows, Index cols) { return (rows + kForming) * (cols + kForming); }

  Layer first_, second_;
  Pairs outer_, inner_;  // successive inner pairs lie side by side in H
  bool by_kind_, outer_is_left_;
  Triangle part_;
};

inline void outer_sum(const Factors& factors, Segments segments, const Array& out, int threads) {
  const Dense<double> H = as_dense<double>(out, 1);
  const Index N = factors.g.shape[0], C = factors.g.shape[1];
  prefer_huge_pages(out);
  if (!N || !C) return H.fill(0);
  threads = threads_for(1.0 * N * C * H.rows * H.rows, threads);

  std::vector<Layer> layers;
  for (Index start = 0; const Segment& segment : segments) {
    layers.push_back({factors, segment, start});
    start += segment.size();
  }
  struct Task {
    const Layer *first, *second;
    Range rows, cols;
    double work;
  };
  std::vector<Task> tasks;
  for (const Layer& layer : layers) {
    for (const Layer* other = layers.data(); other <= &layer; ++other) {
      // A task may copy all of the second layer's outputs, so that is the one with fewer.
      const bool wider = layer.segment.O >= other->segment.O;
      const Layer *first = wider ? &layer : other, *second = wider ? other : &layer;
      const LayerProduct block(*first, *second);
      for (const Range cols : Blocks(block.right().count(), kPairColumns, kTileCols<double>)) {
        // Tall tasks pack the right less often. Their sums take up to 9 MB over all threads.
        const Index top = block.top(cols), tallest = std::max(5200 / threads, 200);
        for (const Range rows : Blocks(block.left().count() - top, tallest, kTileRows)) {
          const double work = 1.0 * rows.count * cols.count * block.depth();
          tasks.push_back({first, second, {top + rows.first, rows.count}, cols, work});
        }
      }
    }
  }
  std::ranges::sort(tasks, std::greater{}, &Task::work);
  parallel_for(std::ssize(tasks), threads, [&](Index at) {
    const Task& task = tasks[at];
    LayerProduct(*task.first, *task.second).run(task.rows, task.cols, H);
  });
}

}  // namespace pylla::PYLLA_ISA
