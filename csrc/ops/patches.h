// One group of a convolution, as matrices.
#pragma once

#include "algebra/small.h"

namespace pylla::PYLLA_ISA {

// The patches [I, (n, t)] of these examples of a [N, channels, *size], in one group.
inline Matrix patches_of(const Array& a, const Convolution& convolution, Range examples,
                         Index group) {
  const Index channels = a.shape[1] / convolution.groups;
  Matrix matrix{a.data, a.dtype, Axis(channels, a.strides[1]), Axis(examples.count, a.strides[0])};
  for (int axis = 0; axis < convolution.dims; ++axis) {
    const Index stride = a.strides[2 + axis];
    matrix.rows.nest(convolution.kernel_size[axis], convolution.dilation[axis] * stride);
    matrix.cols.nest(convolution.positions[axis], convolution.stride[axis] * stride);
  }
  return matrix.shifted(examples.first * a.strides[0] + group * channels * a.strides[1]);
}

// One group of one example.
struct Group {
  const Convolution& convolution;
  Index n, index;

  // The patches [I, T].
  Matrix patches(const Array& a) const { return patches_of(a, convolution, {n, 1}, index); }

  // The rows (c, o) of an array [N, C, O, ...], for some or all of the group's o.
  Matrix rows(const Array& array, Range outputs) const {
    const Index first = index * (array.shape[2] / convolution.groups) + outputs.first;
    const Matrix matrix{array.data, array.dtype,
                        Axis(array, 1, 2).nest(outputs.count, array.strides[2]),
                        Axis(array, 3, array.ndim)};
    return matrix.shifted(n * array.strides[0] + first * array.strides[2]);
  }
  Matrix rows(const Array& array) const {
    return rows(array, {0, array.shape[2] / convolution.groups});
  }
};

// Whether g · patchesᵀ is faster with vectors along the positions. So few inputs, as in a first or
// a depthwise layer, would leave many of a tile's lanes empty.
inline bool is_narrow(const Matrix& g, const Matrix& patches) {
  return patches.rows.count < kManyRows && patches.cols.count >= 128 && g.cols.is_contiguous();
}

// out = g · patchesᵀ, an example's block.
template <class Real>
void multiply_patches(const Matrix& g, const Matrix& patches, const Matrix& out) {
  if (!is_narrow(g, patches)) return product<Real>(g, patches, out, Start::zero);
  narrow_product<Real>(g, patches, out);
}

// Multiply-adds to form every example's block. Packing the patches costs about 16 more rows.
inline double block_multiply_adds(const Array& g, const Convolution& convolution) {
  const double rows = Axis(g, 0, 3).count + 16.0 * g.shape[0] * convolution.groups;
  return rows * Axis(g, 3, g.ndim).count * convolution.inputs;
}

}  // namespace pylla::PYLLA_ISA
