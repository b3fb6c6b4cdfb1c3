// The blocked product left · rightᵀ around the register tile.
//
// A block of the right is packed once and stays in the level-2 cache. Strips of the left pass
// over it, each staying in the level-1 cache while it meets every panel.
#pragma once

#include "algebra/tile.h"

namespace pylla::PYLLA_ISA {

template <class Real>
constexpr Index kDepthBlock = 1280 / sizeof(Real);
constexpr Index kRowBlock = 48;
constexpr Index kPanelsBytes = 288 << 10;

// Whether a product starts from zero or from what its output holds.
enum class Start { zero, output };

// An epilogue folds a vector of sums at (i, j) into the output's, the tiles' padding included. It
// runs once for each block of the depth, so over several blocks it must be linear in the sums.
struct Add {
  auto operator()(auto out, auto sums, Index, Index) const { return out + sums; }
};
struct Subtract {
  auto operator()(auto out, auto sums, Index, Index) const { return out - sums; }
};

// The steps of the depth at which these rows of a triangular operand may be non-zero.
inline Range clip(Range depth, const Matrix& operand, Range rows) {
  const Index diagonal = operand.rows.first - operand.cols.first;
  Index first = depth.first, end = depth.end();
  if (operand.triangle == Triangle::lower) end = std::min(end, diagonal + rows.end());
  if (operand.triangle == Triangle::upper) first = std::max(first, diagonal + rows.first);
  return {first, std::max<Index>(end - first, 0)};
}

// Folds one tile into out[0..kTileRows)[column..], which is element (i, j) of the product.
template <class Real, int Vectors, class Epilogue>
[[gnu::noinline]] void fold_tile(const Real* const* rows, Index step, const Real* panel,
                                 Range depth, Real* const* out, Index column, Start start, Index i,
                                 Index j, Epilogue epilogue) {
  unroll<kTileRows>([&](int r) {
    __builtin_prefetch(out[r] + column, 1);
    __builtin_prefetch(out[r] + column + Vectors * kLanes<Real> - 1, 1);
  });
  const Tile<Real, Vectors> tile(rows, step, panel, depth);
  const auto fold = [&](auto previous) {
    tile.for_each([&](int r, int v) {
      Real* const to = out[r] + column + v * kLanes<Real>;
      store(to, epilogue(previous(to), tile.sums[r][v], i + r, j + v * kLanes<Real>));
    });
  };
  if (start == Start::zero) {
    fold([](const Real*) { return Vector<Real>{}; });
  } else {
    fold([](const Real* from) { return load(from); });
  }
}

// fold_tile for the first `height` rows and `width` columns. A ragged tile goes through a copy.
template <class Real, class Epilogue>
[[gnu::always_inline]] inline void fold_part(const Real* const* rows, Index step, const Real* panel,
                                             Range depth, Real* const* out, Index column,
                                             Index height, Index width, Start start, Index i,
                                             Index j, const Epilogue& epilogue) {
  with_vectors<Real>(width, [&]<int Vectors>() {
    const auto fold = fold_tile<Real, Vectors, Epilogue>;
    if (height == kTileRows && width == Vectors * kLanes<Real>) {
      return fold(rows, step, panel, depth, out, column, start, i, j, epilogue);
    }
    Real copy[kTileRows][Vectors * kLanes<Real>], *copy_rows[kTileRows];
    for (Index r = 0; r < kTileRows; ++r) {
      copy_rows[r] = copy[r];
      if (start == Start::zero) continue;
      unroll<Vectors>([&](int v) { store(copy[r] + v * kLanes<Real>, Vector<Real>{}); });
      if (r < height) convert(out[r] + column, width, copy[r]);
    }
    fold(rows, step, panel, depth, copy_rows, 0, start, i, j, epilogue);
    for (Index r = 0; r < height; ++r) convert(copy[r], width, out[r] + column);
  });
}

// out = epilogue(zero or out, left · rightᵀ), on one thread, with products in Real.
//
// `out` holds Reals and has contiguous columns. If it is marked lower, the tiles are skipped that
// lie above the diagonal of the whole product, of which the operands may be slices. An operand
// marked triangular must hold zeros in its other triangle; most of them are skipped.
template <class Real, class Epilogue = Add>
void product(const Matrix& left, const Matrix& right, const Matrix& out, Start start,
             const Epilogue& epilogue = {}) {
  const auto wanted_cols = [&](Index row_end) {
    if (out.triangle != Triangle::lower) return right.rows.count;
    return std::clamp<Index>(left.rows.first + row_end - right.rows.first, 0, right.rows.count);
  };
  const bool triangular = left.triangle != Triangle::both || right.triangle != Triangle::both;
  const Blocks depths(left.cols.count, kDepthBlock<Real>);
  const Blocks row_blocks(left.rows.count, kRowBlock, kTileRows);
  const Blocks col_blocks(wanted_cols(left.rows.count),
                          kPanelsBytes / (depths.size() * sizeof(Real)), kTileCols<Real>);
  const Offsets out_offsets(out.rows);
  const Buffer<Real*> out_rows(out.rows.count);
  for (Index i = 0; i < out.rows.count; ++i) {
    out_rows[i] = static_cast<Real*>(out.data) + out.cols.first + out_offsets[i];
    if (!depths.count() && start == Start::zero) std::fill_n(out_rows[i], out.cols.count, 0);
  }

  for (const Range cols : col_blocks) {
    for (const Range depth : depths) {
      const Start from = depth.first ? Start::output : start;
      const auto nonzero = [&](Range row_part, Range col_part) {
        return clip(clip(depth, left, row_part), right, col_part);
      };
      if (from == Start::output && !nonzero({0, left.rows.count}, cols).count) continue;
      const Panels<Real> panels(right.block(cols, depth));
      for (const Range rows : row_blocks) {
        if (wanted_cols(rows.end()) <= cols.first) continue;
        const Rows<Real> strips(left.block(rows, depth));
        for (Index i = rows.first; i < rows.end(); i += kTileRows) {
          const Index height = std::min(kTileRows, rows.end() - i);
          const Index end = std::min(cols.end(), wanted_cols(i + height));
          for (Index j = cols.first; j < end; j += kTileCols<Real>) {
            const Index width = std::min(kTileCols<Real>, cols.end() - j);
            Range steps{0, depth.count};
            if (triangular) {
              steps = nonzero({i, height}, {j, width});
              if (from == Start::output && !steps.count) continue;
              steps.first = steps.count ? steps.first - depth.first : 0;
            }
            fold_part(strips.at(i - rows.first), strips.step, panels.at(j - cols.first), steps,
                      &out_rows[i], j, height, width, from, i, j, epilogue);
          }
        }
      }
    }
  }
}

// The product, with blocks of its rows shared among threads.
template <class Real, class Epilogue = Add>
void parallel_product(const Matrix& left, const Matrix& right, const Matrix& out, Start start,
                      int threads, const Epilogue& epilogue = {}) {
  const Index rows = left.rows.count;
  threads = threads_for(0.25 * rows * right.rows.count * left.cols.count, threads);
  // Several blocks for each thread even out triangles. The longest, a lower one's last, go first.
  const Blocks blocks(rows, threads > 1 ? std::max(kRowBlock, rows / (4 * threads)) : rows,
                      kTileRows, threads);
  parallel_for(blocks.count(), threads, [&](Index task) {
    const Range part = blocks[left.triangle == Triangle::upper ? task : blocks.count() - 1 - task];
    product<Real>(left.row_block(part), right, out.row_block(part), start, epilogue);
  });
}

}  // namespace pylla::PYLLA_ISA
