// The register tile, and the forms in which it reads its two operands.
//
// A tile is kTileRows × kTileCols of left · rightᵀ. At each step of the depth it broadcasts one
// element from each of the left's rows, which may therefore lie anywhere, and loads kTileVectors
// vectors of the right, which must be packed into panels.
#pragma once

#include <cstdlib>

#include "algebra/copy.h"

namespace pylla::PYLLA_ISA {

// The sums, one step of the right and one broadcast fill 15 of 16 registers, or 28 of 32.
constexpr Index kTileRows = PYLLA_REGISTERS == 32 ? 8 : 6;
constexpr int kTileVectors = PYLLA_REGISTERS == 32 ? 3 : 2;
template <class Real>
constexpr Index kTileCols = kTileVectors * kLanes<Real>;

// Packs the whole groups of Width rows of a matrix whose rows are adjacent in memory, each as
// [depth, Width], `stride` apart. It reads in the order of memory.
template <Index Width, class Real>
void interleave(const Matrix& from, Table cols, Real* to, Index stride) {
  from.visit([&, count = from.rows.count](const auto* data) {
    data += from.rows.first;
    for (Index k = 0; k < cols.count; ++k, to += Width) {
      const auto *const col = data + cols[k], *const ahead =
                                                  data + cols[std::min(k + 6, cols.count - 1)];
      Real* out = to;
      for (Index i = 0; i + Width <= count; i += Width, out += stride) {
        __builtin_prefetch(ahead + i);
        convert(col + i, Width, out);
      }
    }
  });
}

// The right operand [count, depth], as panels [depth, kTileCols] of kTileCols of its rows each.
template <class Real>
class Panels {
 public:
  static constexpr Index kWidth = kTileCols<Real>;

  // The depth is padded to whole tiles, since a solve writes its tiles into the panels.
  Panels(Index rows, Index cols)
      : count(rows),
        depth(cols),
        padded_(round_up(cols, kTileRows)),
        memory_(round_up(rows, kWidth) * padded_) {}

  explicit Panels(const Matrix& from) : Panels(from.rows.count, from.cols.count) { pack(0, from); }

  // Fills the panels from the one that starts at row `first` on.
  void pack(Index first, const Matrix& from) const {
    const Offsets rows(from.rows), cols(from.cols);
    const bool adjacent = from.rows.is_contiguous();
    if (adjacent) interleave<kWidth>(from, cols, at(first), padded_ * kWidth);
    from.visit([&](const auto* data) {
      for (Index j = 0; j < rows.count; j += kWidth) {
        const Dense<Real> panel{at(first + j), depth, width(first + j), kWidth};
        std::fill(panel[panel.cols < kWidth ? 0 : depth], panel[padded_], 0);
        if (!adjacent || panel.cols < kWidth) gather(data, cols, rows.from(j), panel);
      }
    });
  }

  // The panel that starts at row j, from step k of the depth on.
  Real* at(Index j, Index k = 0) const { return memory_.data() + j * padded_ + k * kWidth; }
  Index width(Index j) const { return std::min(kWidth, count - j); }
  void clear() const { std::fill(at(0), at(round_up(count, kWidth)), 0); }

  Matrix matrix() const {
    const Axis rows = Axis(ceil_div(count, kWidth), kWidth * padded_).nest(kWidth, 1);
    return {at(0), kDtype<Real>, rows[{0, count}], Axis(depth, kWidth)};
  }

  const Index count, depth;

 private:
  Index padded_;
  Buffer<Real> memory_;
};

// The left operand [count, depth], as a pointer to each row and a step along it. It stays in place
// unless it needs converting, or its steps would waste the cache.
template <class Real>
class Rows {
 public:
  explicit Rows(const Matrix& from) : Rows(from, is_usable_in_place(from)) {}

  // The kTileRows rows from i on. Those past the end repeat the last.
  const Real* const* at(Index i) const { return &starts_[i]; }
  const Real* operator[](Index i) const { return starts_[i]; }

  const Index count, step;

 private:
  static bool is_usable_in_place(const Matrix& from) {
    const Index step_bytes = std::abs(from.cols.stride()) * sizeof(Real);
    const bool cached = step_bytes <= 128 ||
                        (from.cols.count <= 128 && step_bytes <= 1024 && step_bytes % 512 != 0);
    return from.dtype == kDtype<Real> && from.cols.is_flat() && cached;
  }

  Rows(const Matrix& from, bool in_place)
      : Rows(from, in_place,
             !in_place && from.rows.is_contiguous() && from.rows.count % kTileRows == 0) {}

  Rows(const Matrix& from, bool in_place, bool interleaved)
      : count(from.rows.count),
        step(in_place      ? from.cols.stride()
             : interleaved ? kTileRows
                           : 1),
        starts_(round_up(count, kTileRows)),
        copy_(in_place ? 0 : count / step, in_place ? 0 : from.cols.count * step) {
    if (in_place) {
      const Offsets rows(from.rows);
      const Real* data = static_cast<Real*>(from.data) + from.cols.first * step;
      for (Index i = 0; i < count; ++i) starts_[i] = data + rows[i];
    } else if (interleaved) {
      interleave<kTileRows>(from, Offsets(from.cols), copy_.data, copy_.stride);
      for (Index i = 0; i < count; ++i) starts_[i] = copy_[i / kTileRows] + i % kTileRows;
    } else {
      read(from, copy_);
      for (Index i = 0; i < count; ++i) starts_[i] = copy_[i];
    }
    for (Index i = count; i % kTileRows; ++i) starts_[i] = starts_[count - 1];
  }

  Buffer<const Real*> starts_;
  Scratch<Real> copy_;
};

template <class Real, int Vectors, int Height = kTileRows>
struct Tile {
  Vector<Real> sums[Height][Vectors];

  [[gnu::always_inline]] Tile() {
    for_each([&](int i, int v) { sums[i][v] = Vector<Real>{}; });
  }
  [[gnu::always_inline]] Tile(const Real* const* rows, Index step, const Real* panel, Range depth)
      : Tile() {
    add(rows, step, panel, depth);
  }

  // sums[i][j] += Σ_k rows[i][k × step] · panel[k][j], for k in `depth`.
  [[gnu::always_inline]] void add(const Real* const* rows, Index step, const Real* panel,
                                  Range depth) {
    const Real* left[Height];
    unroll<Height>([&](int i) { left[i] = rows[i]; });
    const Real* const end = panel + depth.end() * kTileCols<Real>;
    panel += depth.first * kTileCols<Real>;
#pragma GCC unroll 2
    for (Index k = depth.first * step; panel < end; k += step, panel += kTileCols<Real>) {
      Vector<Real> right[Vectors];
      unroll<Vectors>([&](int v) { right[v] = load(panel + v * kLanes<Real>); });
      for_each([&](int i, int v) { sums[i][v] += left[i][k] * right[v]; });
    }
  }

  // out[i × stride + j] += sums[i][j].
  [[gnu::always_inline]] void add_to(Real* out, Index stride) const {
    for_each([&](int i, int v) {
      Real* const to = out + i * stride + v * kLanes<Real>;
      store(to, load(to) + sums[i][v]);
    });
  }

  template <class Body>
  [[gnu::always_inline]] static void for_each(const Body& body) {
#pragma GCC unroll 16
    for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) body(i, v);
    }
  }
};

// Calls body<Vectors>() with the fewest vectors that cover `width` columns of a tile.
template <class Real, int Vectors = kTileVectors, class Body>
[[gnu::always_inline]] inline void with_vectors(Index width, const Body& body) {
  if constexpr (Vectors > 1) {
    if (width <= (Vectors - 1) * kLanes<Real>) return with_vectors<Real, Vectors - 1>(width, body);
  }
  body.template operator()<Vectors>();
}

// Calls body<Height>() with a tile's height that covers these rows, or the first kTileRows of them.
// Fewer than four rows would wait on their own sums.
template <class Body>
[[gnu::always_inline]] inline void with_height(Index rows, const Body& body) {
  rows <= 4 ? body.template operator()<4>() : body.template operator()<kTileRows>();
}

}  // namespace pylla::PYLLA_ISA
