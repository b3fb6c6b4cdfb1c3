// Copies between a Matrix of any layout and dtype and a Dense one: the loader of every product.
#pragma once

#include <utility>

#include "algebra/matrix.h"

namespace pylla::PYLLA_ISA {

// Loads Lanes elements, converted. gcc 12 makes one instruction of this list of lanes, and several
// of __builtin_convertvector.
template <int Lanes, class From, class To>
[[gnu::always_inline]] inline void load_as(const From* from, Vector<To, Lanes>& to) {
  Vector<From, Lanes> in;
  std::memcpy(&in, from, sizeof in);
  [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    to = Vector<To, Lanes>{static_cast<To>(in[Lane])...};
  }(std::make_integer_sequence<int, Lanes>{});
}

// to[k] = from[k], by the widest vectors that fit. The last may overlap the one before.
template <class From, class To, int Lanes = kLanes<To>>
[[gnu::always_inline]] inline void convert(const From* from, Index count, To* to) {
  if constexpr (Lanes == 1) {
    if (count) *to = static_cast<To>(*from);
  } else {
    if (count < Lanes) return convert<From, To, Lanes / 2>(from, count, to);
    const auto move = [&](Index at) {
      Vector<To, Lanes> vector;
      load_as<Lanes, From, To>(from + at, vector);
      std::memcpy(to + at, &vector, sizeof vector);
    };
    for (Index at = 0; at < count - Lanes; at += Lanes) move(at);
    move(count - Lanes);
  }
}

// to[i][j] = from[cols[j] + i] for i, j < 4.
template <class From, class To>
[[gnu::always_inline]] inline void transpose_four(const From* from, const Index* cols, To* to,
                                                  Index stride) {
  using Four = Vector<To, 4>;
  Four in[4];
  unroll<4>([&](int j) {
    load_as<4, From, To>(from + cols[j], in[j]);
    // Adding zero stops gcc from folding the shuffles into the conversion, lane by lane.
    if constexpr (!std::is_same_v<From, To>) in[j] += 0;
  });
  // Interleave pairs of rows within 128-bit halves, which is one instruction, then join the pairs.
  constexpr int kSecond = sizeof(To) == 4 ? 1 : 2, kThird = 3 - kSecond;
  Four pairs[4];
  unroll<2>([&](int p) {
    const Four &x = in[2 * p], &y = in[2 * p + 1];
    pairs[p] = __builtin_shufflevector(x, y, 0, 4, kSecond, kSecond + 4);
    pairs[2 + p] = __builtin_shufflevector(x, y, kThird, kThird + 4, 3, 7);
  });
  const auto put = [&](int i, const Four& row) { std::memcpy(to + i * stride, &row, sizeof row); };
  put(0, __builtin_shufflevector(pairs[0], pairs[1], 0, 1, 4, 5));
  put(kSecond, __builtin_shufflevector(pairs[0], pairs[1], 2, 3, 6, 7));
  put(kThird, __builtin_shufflevector(pairs[2], pairs[3], 0, 1, 4, 5));
  put(3, __builtin_shufflevector(pairs[2], pairs[3], 2, 3, 6, 7));
}

// The same for j < Width, which is 4 or 8. Eight floats take one transpose in each 128-bit half.
template <int Width, class From, class To>
[[gnu::always_inline]] inline void transpose(const From* from, const Index* cols, To* to,
                                             Index stride) {
  if constexpr (Width == 8 && sizeof(From) == 4 && sizeof(To) == 4 && kLanes<To> >= 8) {
    using Eight = Vector<To, 8>;
    Eight in[4], pairs[4];
    unroll<4>([&](int j) {
      Vector<To, 4> low, high;
      std::memcpy(&low, from + cols[j], sizeof low);
      std::memcpy(&high, from + cols[4 + j], sizeof high);
      in[j] = __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
    });
    unroll<2>([&](int p) {
      pairs[p] = __builtin_shufflevector(in[2 * p], in[2 * p + 1], 0, 8, 1, 9, 4, 12, 5, 13);
      pairs[2 + p] = __builtin_shufflevector(in[2 * p], in[2 * p + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    });
    unroll<2>([&](int p) {
      const Eight &x = pairs[2 * p], &y = pairs[2 * p + 1];
      const Eight even = __builtin_shufflevector(x, y, 0, 1, 8, 9, 4, 5, 12, 13);
      const Eight odd = __builtin_shufflevector(x, y, 2, 3, 10, 11, 6, 7, 14, 15);
      std::memcpy(to + 2 * p * stride, &even, sizeof even);
      std::memcpy(to + (2 * p + 1) * stride, &odd, sizeof odd);
    });
  } else {
    unroll<Width / 4>([&](int q) { transpose_four(from, cols + 4 * q, to + 4 * q, stride); });
  }
}

// Width columns of a gather, from the j-th on: by transposes where rows are adjacent.
template <int Width, class From, class To>
[[gnu::always_inline]] inline void gather_columns(const From* from, Table rows, Table cols, Index j,
                                                  const Dense<To> to) {
  Index these[Width];
  std::copy_n(cols.offsets + j, Width, these);
  // Runs this short end before the processor's own prefetcher has noticed them.
  const Index* const ahead = cols.offsets + std::min(j + 8, cols.count - Width);
  for (Index i = 0; i < to.rows;) {
    const From* const row = from + rows[i];
    To* const out = to[i] + j;
    if (const Index run = std::min(rows.runs[i], to.rows - i); run >= 4) {
      for (Index k = 0; k < run - 4; k += 4) {
        if (k * sizeof(From) % 64 == 0) {
          unroll<Width>([&](int c) { __builtin_prefetch(row + k + ahead[c]); });
        }
        transpose<Width>(row + k, these, out + k * to.stride, to.stride);
      }
      transpose<Width>(row + run - 4, these, out + (run - 4) * to.stride, to.stride);
      i += run;
    } else {
      unroll<Width>([&](int k) { out[k] = static_cast<To>(row[these[k]]); });
      ++i;
    }
  }
}

// to[i][j] = from[rows[i] + cols[j]]: by vector moves where columns are adjacent, by transposes
// where rows are, and otherwise one by one.
template <class From, class To>
void gather(const From* from, Table rows, Table cols, const Dense<To> to) {
  const bool wide = to.cols >= 8 && to.rows && rows.runs[0] > 1;
  for (Index j = 0; j < to.cols;) {
    const Index run = std::min(cols.runs[j], to.cols - j);
    if (run >= (wide ? 8 : 4) || to.cols < 4) {
      for (Index i = 0; i < to.rows; ++i) convert(from + rows[i] + cols[j], run, to[i] + j);
      j += run;
    } else if (wide && to.cols - j > 4) {
      j = std::min(j, to.cols - 8);
      gather_columns<8>(from, rows, cols, j, to);
      j += 8;
    } else {
      j = std::min(j, to.cols - 4);
      gather_columns<4>(from, rows, cols, j, to);
      j += 4;
    }
  }
}

template <class Real>
void read(const Matrix& from, const Dense<Real>& to) {
  const Offsets rows(from.rows);
  from.visit([&](const auto* data) {
    if (!from.cols.is_contiguous()) return gather(data, rows, Offsets(from.cols), to);
    const Dense<Real> out = to;
    data += from.cols.first;
    for (Index i = 0; i < out.rows; ++i) convert(data + rows[i], out.cols, out[i]);
  });
}

// The columns of `to` must be contiguous.
template <class Real>
void write(const Dense<Real>& from, const Matrix& to) {
  const Offsets rows(to.rows);
  to.visit([&, in = from](auto* data) {
    data += to.cols.first;
    for (Index i = 0; i < in.rows; ++i) convert(in[i], in.cols, data + rows[i]);
  });
}

// to[k] += from[k], by the widest vectors that fit.
template <class Real, int Lanes = kLanes<Real>>
[[gnu::always_inline]] inline void add(const Real* from, Index count, Real* to) {
  if constexpr (Lanes == 1) {
    if (count) *to += *from;
  } else {
    for (; count >= Lanes; count -= Lanes, from += Lanes, to += Lanes) {
      Vector<Real, Lanes> term, sum;
      std::memcpy(&term, from, sizeof term);
      std::memcpy(&sum, to, sizeof sum);
      sum += term;
      std::memcpy(to, &sum, sizeof sum);
    }
    add<Real, Lanes / 2>(from, count, to);
  }
}

// to += from, where elements of `to` may coincide, as those of overlapping patches do.
template <class Real>
void scatter_add(const Dense<Real> from, const Matrix& to) {
  const Offsets rows(to.rows), cols(to.cols);
  for (Index i = 0; i < from.rows; ++i) {
    Real* const row = static_cast<Real*>(to.data) + rows[i];
    for (Index j = 0; j < from.cols; j += cols.runs[j])
      add(from[i] + j, cols.runs[j], row + cols[j]);
  }
}

// Copies the lower triangle of a square matrix onto the upper.
template <class Real>
void mirror(const Dense<Real>& square) {
  constexpr Index kStrip = 16;
  for (Index first = 0; first < square.rows; first += kStrip) {
    const Range strip{first, std::min(kStrip, square.rows - first)}, before{0, first};
    if (first) read(square.block(strip, before).matrix().transposed(), square.block(before, strip));
    for (Index i = first; i < strip.end(); ++i) {
      for (Index j = first; j < i; ++j) square[j][i] = square[i][j];
    }
  }
}

template <class Real>
void clear_upper(const Dense<Real>& square) {
  for (Index i = 0; i < square.rows; ++i) std::fill(square[i] + i + 1, square[i] + square.cols, 0);
}

// A Scratch that starts as a copy of a Matrix.
template <class Real>
struct Copy : Scratch<Real> {
  explicit Copy(const Matrix& from) : Scratch<Real>(from.rows.count, from.cols.count) {
    read(from, *this);
  }
};

}  // namespace pylla::PYLLA_ISA
