// The moments of a 2-D convolution's patches with unit steps, where patches overlap the most.
//
// Taps k and l give Σ_p a[i, p] a[j, p + l − k] over a window of pixels p. Pairs of taps with one
// lag l − k differ only at the edges of their windows, so the rest is summed once: a 3 × 3 kernel
// has 45 pairs and 13 lags. Every piece is added, and none subtracted, so nothing cancels.
#pragma once

#include "ops/patches.h"

namespace pylla::PYLLA_ISA {

// One axis of the kernel.
struct Windows {
  Index taps, positions;

  Index pixels() const { return taps + positions - 1; }

  // Calls body(pixels, taps) for each run of pixels that lies in the windows of the same taps k,
  // among those for which k + lag is a tap too.
  template <class Body>
  [[gnu::always_inline]] void for_each_run(Index lag, const Body& body) const {
    const Index first = std::max<Index>(0, -lag), last = taps - 1 - std::max<Index>(0, lag);
    for (Index p = first; p < last + positions;) {
      const Index low = std::max(first, p - positions + 1), high = std::min(last, p);
      const Index end = p < last ? p + 1 : low + positions;
      body(Range{p, end - p}, Range{low, high + 1 - low});
      p = end;
    }
  }

  // The products along this axis, over all lags.
  Index products() const { return (2 * taps - 1) * pixels() - taps * (taps - 1); }
};

class LaggedMoments {
  static constexpr Index kWidth = kTileCols<double>, kTile = kTileRows * kWidth;

 public:
  LaggedMoments(const Array& a, const Convolution& convolution)
      : a_(a),
        down_{convolution.kernel_size[0], convolution.positions[0]},
        across_{convolution.kernel_size[1], convolution.positions[1]},
        taps_(down_.taps * across_.taps),
        channels_(a.shape[1] / convolution.groups) {}

  // Whether this applies, and takes fewer cycles than the product of the patches.
  static bool suits(const Array& a, const Convolution& convolution) {
    const auto unit = [&](int axis) {
      return convolution.stride[axis] == 1 && convolution.dilation[axis] == 1;
    };
    if (convolution.dims != 2 || !unit(0) || !unit(1) || !a.shape[0]) return false;
    const LaggedMoments self(a, convolution);
    const double I = convolution.inputs, T = self.down_.positions * self.across_.positions;
    const double area = round_up(self.channels_, 4) * round_up(self.channels_, kLanes<double>);
    const double products = self.down_.products() * self.across_.products() / 2.0;
    const double lagged = products * std::max(area, 8.0 * kLanes<double>) +
                          32 * I * I / std::min(a.shape[0], self.examples_at_once());
    return self.taps_ > 1 && self.taps_ <= 121 && lagged < T * I * (I / 2 + 8);
  }

  // Adds to both triangles of `sums` [I, I] the share of some channels of a group: their taps k
  // with the taps l ≤ k of every channel.
  void add_to(const Dense<double>& sums, Index group, Range examples, Range channels) const {
    const Buffer<double> pairs(taps_ * (taps_ + 1) / 2 * kTile);
    for (const Range few : Blocks(examples.count, examples_at_once())) {
      // With the examples innermost, a run of pixels is one range of the depth.
      const Matrix images{a_.data, a_.dtype, Axis(channels_, a_.strides[1]),
                          Axis(a_, 2, 4).nest(few.count, a_.strides[0])};
      const Panels<double> panels(images.shifted((examples.first + few.first) * a_.strides[0] +
                                                 group * channels_ * a_.strides[1]));
      for (Index i = channels.first; i < channels.end(); i += kTileRows) {
        const Range rows{i, std::min(kTileRows, channels.end() - i)};
        for (Index j = 0; j < channels_; j += kWidth) {
          with_vectors<double>(panels.width(j), [&]<int Vectors>() {
            with_height(rows.count, [&]<int Height>() {
              sum_pairs<Vectors, Height>(panels, rows, j, few.count, pairs.data());
            });
          });
          spread(pairs.data(), rows, {j, panels.width(j)}, sums);
        }
      }
    }
  }

 private:
  // So many that two rows of pixels stay in the level-1 cache.
  Index examples_at_once() const { return std::max<Index>(1, 256 / across_.pixels()); }

  // pairs [(k, l ≤ k), row, column] for one tile of channels.
  template <int Vectors, int Height>
  [[gnu::noinline]] void sum_pairs(const Panels<double>& panels, Range rows, Index j,
                                   Index examples, double* pairs) const {
    const Index K = across_.taps, line = across_.pixels() * examples * kWidth;
    const double* starts[Height];
    unroll<Height>([&](int r) {
      const Index i = std::min(rows.first + r, rows.end() - 1);
      starts[r] = panels.at(i - i % kWidth) + i % kWidth;
    });
    std::fill_n(pairs, taps_ * (taps_ + 1) / 2 * kTile, 0);
    const Buffer<double> lines(K * K * kTile);  // [kx, lx] of some rows of pixels

    const auto add_line = [&](Index y, Index dy) {
      const double* left[Height];
      unroll<Height>([&](int r) { left[r] = starts[r] + y * line; });
      for (Index dx = 1 - K; dx < (dy ? K : 1); ++dx) {
        const double* const right = panels.at(j, dx * examples) + (y + dy) * line;
        across_.for_each_run(dx, [&](Range pixels, Range taps) {
          const Tile<double, Vectors, Height> tile(left, kWidth, right, pixels * examples);
          for (Index k = taps.first; k < taps.end(); ++k) {
            tile.add_to(&lines[(k * K + k + dx) * kTile], kWidth);
          }
        });
      }
    };
    for (Index dy = 1 - down_.taps; dy <= 0; ++dy) {
      down_.for_each_run(dy, [&](Range pixels, Range taps) {
        std::fill_n(lines.data(), K * K * kTile, 0);
        for (Index y = pixels.first; y < pixels.end(); ++y) add_line(y, dy);
        for (Index k = taps.first * K; k < taps.end() * K; ++k) {
          const Index first = k * (k + 1) / 2 + (k / K + dy) * K, count = dy ? K : k % K + 1;
          add(&lines[k % K * K * kTile], count * kTile, pairs + first * kTile);
        }
      });
    }
  }

  void spread(const double* pairs, Range rows, Range cols, const Dense<double> sums) const {
    const Index taps = taps_;
    for (Index i = 0; i < rows.count; ++i) {
      for (Index j = 0; j < cols.count; ++j) {
        const double* from = pairs + i * kWidth + j;
        double* const block = sums[(rows.first + i) * taps] + (cols.first + j) * taps;
        double* const mirrored = sums[(cols.first + j) * taps] + (rows.first + i) * taps;
        for (Index k = 0; k < taps; ++k, from += kTile) {
          for (Index l = 0; l < k; ++l, from += kTile) {
            mirrored[l * sums.stride + k] = block[k * sums.stride + l] += *from;
          }
          block[k * sums.stride + k] += *from;
        }
      }
    }
  }

  const Array& a_;
  Windows down_, across_;
  Index taps_, channels_;
};

}  // namespace pylla::PYLLA_ISA
