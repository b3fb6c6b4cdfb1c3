// Convolutions with one channel in each group. A group's product is too small for the tile, so
// vectors run across the groups.
#pragma once

#include "ops/patches.h"

namespace pylla::PYLLA_ISA {

// Many outputs in a group make a product that the tile does take.
inline bool is_depthwise(const Array& a, const Convolution& convolution, Index outputs_each = 1) {
  return convolution.groups == a.shape[1] && convolution.groups >= 8 && outputs_each <= 4;
}

// Up to kTileCols groups of one example, as [pixel, group].
template <class Real>
class Depthwise {
  static constexpr Index kWidth = kTileCols<Real>, kTaps = 3;

 public:
  Depthwise(const Array& a, const Convolution& convolution, Range groups)
      : Depthwise(a, groups, copied_patches(a, convolution)) {}

  // Calls body(c, o, J [tap, group]) for example n, with o counted within each group.
  template <class Body>
  void for_each_block(Index n, const Array& g, const Body& body) const {
    const Index each = g.shape[2] / a_.shape[1];
    const Panels<Real> outputs(groups_.count, corners_.count);
    const Offsets positions(Axis(corners_.count, kWidth));
    const Scratch<Real> padded(round_up(taps_.count, kTaps), kWidth);
    const Dense<Real> block = padded.row_block({0, taps_.count});
    const Matrix rows{g.data, g.dtype, Axis(a_.shape[1], each * g.strides[2])[groups_],
                      Axis(g, 3, g.ndim)};
    read_example(n);
    for (Index c = 0; c < g.shape[1]; ++c) {
      for (Index o = 0; o < each; ++o) {
        outputs.pack(0, rows.shifted(n * g.strides[0] + c * g.strides[1] + o * g.strides[2]));
        padded.fill(0);
        add_products(outputs.at(0), positions, block);
        body(c, o, block);
      }
    }
  }

  // Adds the moments of these examples' patches to the lower triangles of sums [(group, k), l].
  void add_moments(Range examples, const Dense<Real>& sums) const {
    const Index I = taps_.count, padded = round_up(I, kTaps);
    const Scratch<Real> moments(I * padded, kWidth);
    moments.fill(0);
    for (Index n = examples.first; n < examples.end(); ++n) {
      read_example(n);
      for (Index k = 0; k < I; ++k) {
        add_products(image_.at(0) + taps_[k], corners_, moments.row_block({k * padded, k + 1}));
      }
    }
    for (Index group = 0; group < groups_.count; ++group) {
      for (Index k = 0; k < I; ++k) {
        Real* const row = sums[(groups_.first + group) * I + k];
        for (Index l = 0; l <= k; ++l) row[l] += moments[k * padded + l][group];
      }
    }
  }

 private:
  Depthwise(const Array& a, Range groups, const Matrix& patches)
      : a_(a),
        groups_(groups),
        taps_(patches.rows),
        corners_(patches.cols),
        image_(groups.count, Axis(a, 2, a.ndim).count) {}

  // Where the patches lie in a copy [pixel, kWidth].
  static Matrix copied_patches(Array a, const Convolution& convolution) {
    for (Index axis = a.ndim - 1, stride = kWidth; axis >= 2; stride *= a.shape[axis--]) {
      a.strides[axis] = stride;
    }
    return patches_of(a, convolution, {0, 1}, 0);
  }

  void read_example(Index n) const {
    const Matrix image{a_.data, a_.dtype, Axis(a_, 1, 2)[groups_], Axis(a_, 2, a_.ndim)};
    image_.pack(0, image.shifted(n * a_.strides[0]));
  }

  // sums[k] += Σ_t x[positions[t]] ⊙ (tap k of the patch at t), for the first sums.rows taps.
  // Rows past those, up to a multiple of kTaps, are spoiled.
  [[gnu::noinline]] void add_products(const Real* x, Table positions,
                                      const Dense<Real> sums) const {
    const Table corners = corners_;
    for (const Range part : Blocks(positions.count, 128)) {
      for (Index k = 0; k < sums.rows; k += kTaps) {
        const Real* taps[kTaps];
        unroll<kTaps>(
            [&](int r) { taps[r] = image_.at(0) + taps_[std::min(k + r, sums.rows - 1)]; });
        Tile<Real, kTileVectors, kTaps> tile;
        for (Index t = part.first; t < part.end(); ++t) {
          const Index at = positions[t], corner = corners[t];
          unroll<kTileVectors>([&](int v) {
            const Vector<Real> weight = load(x + at + v * kLanes<Real>);
            unroll<kTaps>([&](int r) {
              tile.sums[r][v] += weight * load(taps[r] + corner + v * kLanes<Real>);
            });
          });
        }
        tile.add_to(sums[k], sums.stride);
      }
    }
  }

  const Array& a_;
  Range groups_;
  Offsets taps_, corners_;
  Panels<Real> image_;
};

}  // namespace pylla::PYLLA_ISA
