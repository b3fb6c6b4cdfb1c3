// Operands whose rows are products of two factors' rows, formed just before the tile reads them.
#pragma once

#include <cmath>

#include "algebra/product.h"

namespace pylla::PYLLA_ISA {

// The rows Σ_c x[(i, c)] ⊙ y[(j, c)], for the pairs (i, j) in row-major order.
struct Pairs {
  Matrix x, y;
  Index C = 1;
  bool symmetric = false;  // x is y, so only j ≤ i are kept

  struct Pair {
    Index i, j;
  };

  Index height() const { return x.rows.count / C; }
  Index width() const { return y.rows.count / C; }
  Index count() const { return symmetric ? width() * (width() + 1) / 2 : height() * width(); }
  Pair operator[](Index k) const {
    if (!symmetric) return {k / width(), k % width()};
    const Index i = (static_cast<Index>(std::sqrt(8.0 * k + 1)) - 1) / 2;
    return {i, k - i * (i + 1) / 2};
  }

  // Calls body(k, i, j) for these pairs, with k counted from the first.
  template <class Body>
  void for_each(Range part, const Body& body) const {
    const Index end = width();
    auto [i, j] = (*this)[part.first];
    for (Index k = 0; k < part.count; ++k) {
      body(k, i, j);
      if (++j == (symmetric ? i + 1 : end)) ++i, j = 0;
    }
  }

  // The i and the j that occur in these pairs.
  std::pair<Range, Range> span(Range part) const {
    const Pair first = (*this)[part.first], last = (*this)[part.end() - 1];
    const Range all{0, symmetric ? last.i + 1 : width()};
    return {{first.i, last.i + 1 - first.i}, first.i == last.i ? Range{first.j, part.count} : all};
  }
  // The rows of x and y that these pairs need.
  Index rows_read(Range part) const {
    const auto [is, js] = span(part);
    return (is.count + js.count) * C;
  }
};

// A float64 copy of what some pairs need, at some steps of the depth.
class PairFactors {
 public:
  PairFactors(const Pairs& pairs, Range part, Range depth)
      : pairs_(pairs),
        span_(pairs.span(part)),
        x_(pairs.x.block(span_.first * pairs.C, depth)),
        y_(pairs.y.block(span_.second * pairs.C, depth)) {}

  // Fills rows of a Scratch with those of the pairs from `first` on.
  void form(Index first, const Dense<double> to) const {
    const Index C = pairs_.C, stride = x_.stride;
    pairs_.for_each({first, to.rows}, [&](Index k, Index i, Index j) {
      const double *x = x_[(i - span_.first.first) * C], *y = y_[(j - span_.second.first) * C];
      double* const out = to[k];
#pragma GCC unroll 4
      for (Index n = 0; n < to.cols; n += kLanes<double>) store(out + n, load(x + n) * load(y + n));
      for (Index c = 1; c < C; ++c) {
        x += stride, y += stride;
        for (Index n = 0; n < to.cols; n += kLanes<double>) {
          store(out + n, load(out + n) + load(x + n) * load(y + n));
        }
      }
    });
  }

 private:
  const Pairs& pairs_;
  std::pair<Range, Range> span_;
  Copy<double> x_, y_;
};

// The most rows of the right whose panels stay in the level-2 cache.
constexpr Index kPairColumns = kPanelsBytes / (kDepthBlock<double> * sizeof(double));

// sums = those rows of `left` · those of `right`ᵀ, along a depth that is not empty. With `part`
// lower, the tiles are skipped that lie above the diagonal of the whole product.
inline void pairs_product(const Pairs& left, Range rows, const Pairs& right, Range cols,
                          Triangle part, const Scratch<double>& sums) {
  constexpr Index kCopied = 1 << 19;
  const Index limit = kCopied / (left.rows_read(rows) + right.rows_read(cols));
  const Blocks depths(left.x.cols.count, std::min(kDepthBlock<double>, limit), kLanes<double>);
  for (const Range depth : depths) {
    const PairFactors down(left, rows, depth), across(right, cols, depth);
    const Panels<double> panels(cols.count, depth.count);
    const Scratch<double> strip(std::max(kTileRows, kTileCols<double>), depth.count);
    for (Index j = 0; j < cols.count; j += kTileCols<double>) {
      across.form(cols.first + j, strip.row_block({0, panels.width(j)}));
      panels.pack(j, strip.row_block({0, panels.width(j)}));
    }
    for (Index i = 0; i < rows.count; i += kTileRows) {
      const Index height = std::min(kTileRows, rows.count - i);
      down.form(rows.first + i, strip.row_block({0, height}));
      double *starts[kTileRows], *out[kTileRows];
      for (Index r = 0; r < kTileRows; ++r) {
        starts[r] = strip[std::min(r, height - 1)];
        out[r] = sums[i + std::min(r, height - 1)];
      }
      const Index end = part == Triangle::lower ? rows.first + i + height - cols.first : cols.count;
      for (Index j = 0; j < std::min(end, cols.count); j += kTileCols<double>) {
        // The padding of `sums` takes the rest of a last vector.
        fold_part<double>(starts, 1, panels.at(j), {0, depth.count}, out, j, height,
                          round_up(panels.width(j), kLanes<double>),
                          depth.first ? Start::output : Start::zero, i, j, Add{});
      }
    }
  }
}

}  // namespace pylla::PYLLA_ISA
