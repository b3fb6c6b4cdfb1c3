// An example's block under a 3 × 3 or 5 × 5 kernel, by minimal filtering along both axes.
//
// The positions are cut into cells of 4 × 4 or 2 × 2. A cell takes 36 multiply-adds for each output
// and channel, in place of 144 or 100, and the sum over cells is one product at each of 36 points.
#pragma once

#include "algebra/winograd.h"
#include "ops/patches.h"

namespace pylla::PYLLA_ISA {

template <class Real, int K>
class FilteredBlock {
  using Filter = Filtering<Real, K>;
  template <int Count>
  using Values = Filter::template Values<Count>;

  static constexpr Index kCell = Filter::kTerms, kWidth = kTileCols<Real>, kStep = kLanes<Real>;
  // The channels whose products stay in the level-1 cache, and the cells that stay in level 2.
  static constexpr Index kChannels = 16, kCells = 64;

 public:
  // For these channels of a [N, channels, height, width].
  FilteredBlock(const Array& a, const Convolution& convolution, Range channels)
      : a_(a),
        channels_(channels),
        height_(convolution.positions[0]),
        width_(convolution.positions[1]),
        across_(ceil_div(width_, kCell)),
        bands_(ceil_div(height_, kCell), kCells / across_),
        plane_(bands_.size() * across_ | 1),
        inputs_(round_up(channels.count, kChannels) * bands_.count() * kPoints * kPoints * plane_) {
  }

  // Calls body(rows, Jᵀ [(channel, tap), rows]) for each panel of example n's g [(c, o), T].
  // Jᵀ has kTileCols columns, and is zero in those past rows.count.
  template <class Body>
  void for_each_panel(Index n, const Matrix& g, const Body& body) const {
    transform_inputs(n);
    const Offsets rows(g.rows), positions(g.cols);
    const Buffer<Real> outputs(kPoints * kPoints * plane_ * kWidth);
    const Buffer<Real> block(channels_.count * K * K * kWidth);
    for (Index j = 0; j < rows.count; j += kWidth) {
      const Index width = std::min(kWidth, rows.count - j);
      for (Index band = 0; band < bands_.count(); ++band) {
        transform<kCell, kWidth, Filter::evaluate>(static_cast<const Real*>(g.data), positions,
                                                   width_, rows.from(j), bands_[band],
                                                   outputs.data());
        for (Index i = 0; i < channels_.count; i += kChannels) {
          with_vectors<Real>(width, [&]<int Vectors>() {
            multiply<Vectors>(inputs(i, band), std::min(kChannels, channels_.count - i),
                              outputs.data(), bands_[band].count * across_, band > 0,
                              &block[i * K * K * kWidth]);
          });
        }
      }
      body(Range{j, width}, Dense<Real>{block.data(), channels_.count * K * K, kWidth, kWidth});
    }
  }

 private:
  // [point, cell, channel] for kChannels channels from i on.
  Real* inputs(Index i, Index band) const {
    return &inputs_[(i * bands_.count() + band * kChannels) * kPoints * kPoints * plane_];
  }

  void transform_inputs(Index n) const {
    const Offsets pixels(Axis(a_, 2, 4)), channels(Axis(a_, 1, 2)[channels_]);
    const Real* const image = static_cast<const Real*>(a_.data) + n * a_.strides[0];
    for (Index i = 0; i < channels_.count; i += kChannels) {
      for (Index band = 0; band < bands_.count(); ++band) {
        transform<kPoints, kChannels, Filter::differences>(
            image, pixels, a_.shape[3], channels.from(i), bands_[band], inputs(i, band));
      }
    }
  }

  // to [point, cell, lane] = the Size × Size pixels at each cell of a band, transformed along both
  // axes. The lanes are Lanes images `width` wide, which continue as zeros past their edges.
  template <int Size, Index Lanes, auto along>
  [[gnu::noinline]] void transform(const Real* data, Table pixels, Index width, Table lanes,
                                   Range band, Real* to) const {
    const Index top = band.first * kCell, count = std::min(Lanes, lanes.count);
    const Index down = (band.count - 1) * kCell + Size, across = (across_ - 1) * kCell + Size;
    const Index height = std::min(down, pixels.count / width - top);
    const Index line = across * Lanes, plane = plane_ * Lanes;
    const Buffer<Real> copy(down * line), half(kPoints * line);
    std::fill(&copy[count < Lanes ? 0 : height * line], &copy[down * line], 0);
    if (across == width) {
      gather(data, pixels.from(top * width), lanes,
             Dense<Real>{copy.data(), height * width, count, Lanes});
    }
    for (Index y = 0; across != width && y < height; ++y) {
      const Dense<Real> row{&copy[y * line], width, count, Lanes};
      gather(data, pixels.from((top + y) * width), lanes, row);
      std::fill(row[width], row[across], 0);
    }

    for (Index y = 0; y < band.count; ++y) {
      for (Index at = 0; at < line; at += Lanes) {
        along_one_axis<Size, Lanes, along>(&copy[y * kCell * line + at], line, &half[at], line);
      }
      for (Index x = 0; x < across_; ++x, to += Lanes) {
        const Real* const from = half.data() + x * kCell * Lanes;
        for (int r = 0; r < kPoints; ++r) {
          along_one_axis<Size, Lanes, along>(from + r * line, Lanes, to + r * plane,
                                             kPoints * plane);
        }
      }
    }
  }

  // Two vectors at a time, so that stores fill whole cache lines.
  template <int Size, Index Lanes, auto along>
  [[gnu::always_inline]] static void along_one_axis(const Real* from, Index from_step, Real* to,
                                                    Index to_step) {
    constexpr int kVectors = Lanes % (2 * kStep) ? 1 : 2;
    for (Index lane = 0; lane < Lanes; lane += kVectors * kStep) {
      Values<kPoints> points[kVectors];
      unroll<kVectors>([&](int v) {
        Values<Size> x;
        unroll<Size>([&](int k) { x[k] = load(from + k * from_step + lane + v * kStep); });
        points[v] = along(x);
      });
      unroll<kPoints>([&](int k) {
        unroll<kVectors>([&](int v) { store(to + k * to_step + lane + v * kStep, points[v][k]); });
      });
    }
  }

  // Sets or adds to block [channel, tap, kWidth] the sum over these cells.
  template <int Vectors>
  [[gnu::noinline]] void multiply(const Real* inputs, Index channels, const Real* outputs,
                                  Index cells, bool adds, Real* block) const {
    // Laid out in the order of their stores, which bound the speed where the cells are few.
    Vector<Real> products[kPoints][kChannels][Vectors], half[kPoints][kChannels][K][Vectors];
    const Index plane = plane_;
    for (int c = 0; c < kPoints; ++c) {
      for (Index i = 0; i < channels; i += kTileRows) {
        with_height(channels - i, [&]<int Height>() {
          const Real* left = inputs + c * kPoints * plane * kChannels + i;
          const Real* right = outputs + c * kPoints * plane * kWidth;
          for (int r = 0; r < kPoints; ++r, left += plane * kChannels, right += plane * kWidth) {
            const Real* rows[Height];
            unroll<Height>([&](int row) { rows[row] = left + row; });
            const Tile<Real, Vectors, Height> tile(rows, kChannels, right, {0, cells});
            tile.for_each([&](int row, int v) { products[r][i + row][v] = tile.sums[row][v]; });
          }
        });
      }
      for (Index i = 0; i < channels; ++i) {
        combine<Vectors>([&](int r, int v) { return products[r][i][v]; },
                         [&](int r, int v, Vector<Real> tap) { half[c][i][r][v] = tap; });
      }
    }
    if (!adds && Vectors < kTileVectors) std::fill_n(block, channels * K * K * kWidth, 0);
    for (Index i = 0; i < channels; ++i) {
      for (int r = 0; r < K; ++r, block += K * kWidth) {
        combine<Vectors>([&](int c, int v) { return half[c][i][r][v]; },
                         [&](int c, int v, Vector<Real> tap) {
                           Real* const to = block + c * kWidth + v * kStep;
                           store(to, adds ? load(to) + tap : tap);
                         });
      }
    }
  }

  // Calls put(k, v, y[k]) for the products at(point, v).
  template <int Vectors, class At, class Put>
  [[gnu::always_inline]] static void combine(const At& at, const Put& put) {
    Values<K> y[Vectors];
    unroll<Vectors>([&](int v) {
      y[v] = Filter::combine({at(0, v), at(1, v), at(2, v), at(3, v), at(4, v), at(5, v)});
    });
    unroll<K>([&](int k) { unroll<Vectors>([&](int v) { put(k, v, y[v][k]); }); });
  }

  const Array& a_;
  Range channels_;
  Index height_, width_, across_;
  Blocks bands_;  // of rows of cells
  Index plane_;   // the cells of a band; odd, so that the points fall in different cache sets
  Buffer<Real> inputs_;
};

// Multiply-adds for each row of g under a K × K kernel, with the transforms at their measured cost.
inline Index count_filtered_multiply_adds(const Convolution& convolution) {
  const Index K = convolution.kernel_size[0], I = convolution.inputs, cell = kPoints + 1 - K;
  const Index cells =
      ceil_div(convolution.positions[0], cell) * ceil_div(convolution.positions[1], cell);
  return cells * (36 * (I / (K * K)) + (K == 3 ? 260 : 130)) + 24 * I;
}

// The kernel's size K, if filtering suits this convolution and is clearly faster, and otherwise 0.
inline int filtered_kernel(const Convolution& convolution, const Array& g) {
  const Index K = convolution.kernel_size[0];
  if (convolution.dims != 2 || convolution.groups != 1 || (K != 3 && K != 5)) return 0;
  for (int axis = 0; axis < 2; ++axis) {
    const bool unit_steps = convolution.stride[axis] == 1 && convolution.dilation[axis] == 1;
    if (convolution.kernel_size[axis] != K || !unit_steps) return 0;
  }
  const Index direct = convolution.positions[0] * convolution.positions[1] * convolution.inputs;
  const bool is_faster = count_filtered_multiply_adds(convolution) < 0.85 * direct;
  return is_faster && g.shape[1] * g.shape[2] >= 8 ? K : 0;
}

}  // namespace pylla::PYLLA_ISA
