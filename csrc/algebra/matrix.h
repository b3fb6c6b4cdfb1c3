// Views of memory as matrices.
#pragma once

#include "algebra/range.h"
#include "algebra/simd.h"
#include "runtime.h"

namespace pylla::PYLLA_ISA {

// A range of an index that runs over up to four nested strided axes, such as (n, c), or a patch's
// (channel, z, y, x). A slice remembers where it lies in the whole.
class Axis : public Range {
 public:
  Axis() : Range{0, 1} {}
  Axis(Index size, Index stride) : Axis() { nest(size, stride); }
  // The array's axes [begin, end), flattened.
  Axis(const Array& array, int begin, int end) : Axis() {
    for (int axis = begin; axis < end; ++axis) nest(array.shape[axis], array.strides[axis]);
  }

  // Adds an innermost axis.
  Axis& nest(Index size, Index stride) {
    count *= size;
    if (size <= 1) return *this;
    if (levels_ && strides_[levels_ - 1] == size * stride) {
      sizes_[levels_ - 1] *= size;
    } else {
      sizes_[levels_++] = size;
    }
    strides_[levels_ - 1] = stride;
    return *this;
  }

  Axis operator[](Range part) const {
    Axis slice = *this;
    slice.first += part.first;
    slice.count = part.count;
    return slice;
  }

  // Whether index i lies at offset i × stride().
  bool is_flat() const { return levels_ <= 1; }
  Index stride() const { return levels_ ? strides_[levels_ - 1] : 1; }
  bool is_contiguous() const { return is_flat() && stride() == 1; }

  // Fills the Table of this range.
  void tabulate(Index* __restrict offsets, Index* __restrict runs) const {
    const Index step = stride(), total = count;
    for (Index done = 0; done < total;) {
      Index offset = 0, length = total - done, rest = first + done;
      for (int level = levels_ - 1; level > 0; rest /= sizes_[level--]) {
        const Index digit = rest % sizes_[level];
        offset += digit * strides_[level];
        if (level == levels_ - 1) length = std::min(length, sizes_[level] - digit);
      }
      offset += rest * (levels_ ? strides_[0] : 1);
      for (; length; --length, ++done, offset += step) {
        offsets[done] = offset;
        runs[done] = step == 1 ? length : 1;
      }
    }
  }

 private:
  int levels_ = 0;
  Index sizes_[4] = {}, strides_[4] = {};
};

// For each index of an Axis, its offset, and how many indices from there on are adjacent in memory.
struct Table {
  const Index *offsets, *runs;
  Index count;

  Index operator[](Index i) const { return offsets[i]; }
  Table from(Index i) const { return {offsets + i, runs + i, count - i}; }
};

class Offsets : public Table {
 public:
  explicit Offsets(const Axis& axis) : memory_(2 * axis.count) {
    offsets = memory_.data();
    runs = offsets + axis.count;
    count = axis.count;
    axis.tabulate(memory_.data(), memory_.data() + axis.count);
  }

 private:
  Buffer<Index> memory_;
};

// Of an operand: where it may be non-zero. Of a result: the part that is wanted.
enum class Triangle { both, lower, upper };

// Element (i, j) lies at data + offset of i in rows + offset of j in cols. That covers every
// strided layout, and a convolution's patches without unfolding them.
struct Matrix {
  void* data;
  Dtype dtype;
  Axis rows, cols;
  Triangle triangle = Triangle::both;

  Matrix block(Range row_part, Range col_part) const {
    return {data, dtype, rows[row_part], cols[col_part], triangle};
  }
  Matrix row_block(Range part) const { return block(part, {0, cols.count}); }
  Matrix col_block(Range part) const { return block({0, rows.count}, part); }
  Matrix only(Triangle part) const { return {data, dtype, rows, cols, part}; }
  Matrix transposed() const {
    using enum Triangle;
    return {data, dtype, cols, rows, triangle == both ? both : triangle == lower ? upper : lower};
  }
  Matrix shifted(Index offset) const {
    const Index bytes = offset * (dtype == Dtype::float32 ? 4 : 8);
    return {static_cast<char*>(data) + bytes, dtype, rows, cols, triangle};
  }

  // Calls body(data), with data a float* or a double*.
  template <class Body>
  void visit(const Body& body) const {
    dtype == Dtype::float32 ? body(static_cast<float*>(data)) : body(static_cast<double*>(data));
  }
};

// The array with its axes before `split` as rows, and the others as columns.
inline Matrix as_matrix(const Array& array, int split) {
  return {array.data, array.dtype, Axis(array, 0, split), Axis(array, split, array.ndim)};
}

// A row-major matrix of a known type.
template <class Real>
struct Dense {
  Real* data;
  Index rows, cols, stride;

  Real* operator[](Index row) const { return data + row * stride; }
  Dense block(Range row_part, Range col_part) const {
    return {(*this)[row_part.first] + col_part.first, row_part.count, col_part.count, stride};
  }
  Dense row_block(Range part) const { return block(part, {0, cols}); }
  Matrix matrix() const { return {data, kDtype<Real>, Axis(rows, stride), Axis(cols, 1)}; }
  operator Matrix() const { return matrix(); }

  void fill(Real value) const {
    for (Index i = 0; i < rows; ++i) std::fill_n((*this)[i], cols, value);
  }
};

// A contiguous array with its axes before `split` as rows.
template <class Real>
Dense<Real> as_dense(const Array& array, int split) {
  const Index cols = Axis(array, split, array.ndim).count;
  return {static_cast<Real*>(array.data), Axis(array, 0, split).count, cols, cols};
}

// An uninitialised matrix whose rows are padded with zeros to whole vectors.
template <class Real>
class Scratch : private Allocation, public Dense<Real> {
 public:
  using Dense<Real>::data;

  Scratch(Index height, Index width)
      : Allocation(height * stride_for(width) * sizeof(Real)),
        Dense<Real>{static_cast<Real*>(Allocation::data()), height, width, stride_for(width)} {
    if (const Index last = width / kLanes<Real> * kLanes<Real>; last < this->stride) {
      for (Index i = 0; i < height; ++i) store((*this)[i] + last, Vector<Real>{});
    }
  }

 private:
  // Rows a multiple of 512 bytes apart would crowd into a few of the cache's sets.
  static Index stride_for(Index width) {
    const Index padded = round_up(width, kLanes<Real>);
    return padded == width && width * sizeof(Real) % 512 == 0 ? width + kLanes<Real> : padded;
  }
};

}  // namespace pylla::PYLLA_ISA
