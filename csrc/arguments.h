// Python's arguments as the kernels' types, and the checks that keep a kernel within its arrays.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <vector>

#include "kernels.h"

namespace pylla {

using Sizes = std::vector<Index>;

inline void require(bool holds, const char* message) {
  if (!holds) throw pybind11::value_error(message);
}

inline std::string describe(std::span<const Index> shape) {
  std::string text;
  for (const Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline std::span<const Index> shape_of(const Array& array) {
  return {array.shape, array.shape + array.ndim};
}

// An array and its name in messages. Each check returns it, so that they chain.
struct Check {
  const char* name;
  const Array& array;

  [[noreturn]] void fail(const std::string& need) const {
    throw pybind11::value_error(std::string(name) + " must " + need + ", got shape " +
                                describe(shape_of(array)));
  }
  const Check& dims(int ndim) const {
    if (array.ndim != ndim) fail("have " + std::to_string(ndim) + " axes");
    return *this;
  }
  const Check& shape(std::span<const Index> wanted) const {
    if (!std::ranges::equal(shape_of(array), wanted)) fail("have shape " + describe(wanted));
    return *this;
  }
  const Check& shape(std::initializer_list<Index> wanted) const {
    return shape({wanted.begin(), wanted.size()});
  }
  // [N, C] or [N, C, C].
  const Check& marginals(Index N, Index C) const {
    return array.ndim == 2 ? shape({N, C}) : shape({N, C, C});
  }
  const Check& dtype(const Array& like) const {
    if (array.dtype == like.dtype) return *this;
    throw pybind11::type_error(std::string(name) + " must be " +
                               (like.dtype == Dtype::float32 ? "float32" : "float64") +
                               " like the other tensors");
  }
  const Check& float64() const {
    if (array.dtype == Dtype::float64) return *this;
    throw pybind11::type_error(std::string(name) + " must be float64");
  }
  const Check& contiguous() const {
    if (std::ranges::count(shape_of(array), 0)) return *this;
    for (Index axis = array.ndim - 1, stride = 1; axis >= 0; stride *= array.shape[axis--]) {
      if (array.shape[axis] > 1 && array.strides[axis] != stride) fail("be contiguous");
    }
    return *this;
  }
};

// Reads T, I and O of each segment in turn. A wide dense segment becomes several, which bounds the
// scratch memory that one needs.
inline std::vector<Segment> parse_segments(const Sizes& layout, const Factors& factors) {
  constexpr Index kDenseWidth = 4096;
  Check{"g", factors.g}.dims(3);
  Check{"a", factors.a}.dims(2).shape({factors.g.shape[0], factors.a.shape[1]});
  require(!layout.empty() && layout.size() % 3 == 0, "layout must hold three sizes a segment");
  const Index A = factors.a.shape[1], G = factors.g.shape[2];
  std::vector<Segment> segments;
  Index a_start = 0, g_start = 0;
  for (std::size_t at = 0; at < layout.size(); at += 3) {
    const Index T = layout[at], I = layout[at + 1], O = layout[at + 2];
    require(T >= 1 && O >= 1 && (I >= 1 || (I == 0 && T == 1)),
            "a segment needs T, I, O ≥ 1, or I = 0 and T = 1");
    require(I <= (A - a_start) / T && O <= (G - g_start) / T, "the segments are wider than a or g");
    for (Index done = 0, width = I ? O : kDenseWidth; done < O; done += width) {
      segments.push_back({T, I, std::min(width, O - done), a_start, g_start + done});
    }
    a_start += T * I;
    g_start += T * O;
  }
  require(a_start == A && g_start == G, "the segments are narrower than a or g");
  return segments;
}

// Checks the geometry against a [N, channels, *size].
inline Convolution parse_convolution(const Array& a, const Sizes& kernel_size, const Sizes& stride,
                                     const Sizes& dilation, Index groups) {
  const std::size_t dims = kernel_size.size();
  require(1 <= dims && dims <= 3 && stride.size() == dims && dilation.size() == dims,
          "kernel_size, stride and dilation must each have the same 1 to 3 axes");
  Check{"a", a}.dims(2 + static_cast<int>(dims));
  require(groups >= 1 && a.shape[1] % groups == 0, "groups must divide the channels of a");
  Convolution convolution{static_cast<int>(dims), {}, {}, {}, {}, groups, a.shape[1] / groups};
  for (std::size_t axis = 0; axis < dims; ++axis) {
    const Index size = a.shape[2 + axis], k = kernel_size[axis], d = dilation[axis];
    require(k >= 1 && d >= 1 && stride[axis] >= 1 && (k == 1 || k - 1 <= (size - 1) / d),
            "kernel_size, stride and dilation must be positive, and the kernel must fit in a");
    convolution.positions[axis] = size ? (size - d * (k - 1) - 1) / stride[axis] + 1 : 0;
    convolution.inputs *= k;
    // A step beyond the input is never taken, and must not overflow an offset.
    convolution.kernel_size[axis] = k;
    convolution.stride[axis] = std::min(stride[axis], size);
    convolution.dilation[axis] = std::min(d, size);
  }
  return convolution;
}

// Checks g [N, C, O, *positions] against a and its geometry.
inline void check_outputs(const Array& g, const Array& a, const Convolution& convolution) {
  Check{"g", g}.dims(3 + convolution.dims).dtype(a);
  require(g.shape[2] % convolution.groups == 0, "groups must divide the channels of g");
  Sizes shape{a.shape[0], g.shape[1], g.shape[2]};
  shape.insert(shape.end(), convolution.positions, convolution.positions + convolution.dims);
  Check{"g", g}.shape(shape);
}

// The geometry of a, g and their block [N, C, O, I].
inline Convolution parse_block(const Array& a, const Array& g, const Array& block,
                               const Sizes& kernel_size, const Sizes& stride, const Sizes& dilation,
                               Index groups) {
  const Convolution convolution = parse_convolution(a, kernel_size, stride, dilation, groups);
  check_outputs(g, a, convolution);
  const Index I = convolution.inputs;
  Check{"the block", block}.shape({g.shape[0], g.shape[1], g.shape[2], I}).dtype(a);
  return convolution;
}

// The head of a capsule named "dltensor", as the DLPack standard lays it out.
struct DLTensor {
  static constexpr int kCpu = 1, kFloat = 2;
  char* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};

inline Array borrow(const DLTensor& tensor) {
  require(tensor.device_type == DLTensor::kCpu, "the C++ kernels take CPU tensors");
  require(tensor.ndim <= Array::kMaxDims, "the C++ kernels take tensors of at most 6 axes");
  if (tensor.type_code != DLTensor::kFloat || tensor.lanes != 1 ||
      (tensor.bits != 32 && tensor.bits != 64)) {
    throw pybind11::type_error("the C++ kernels take float32 or float64 tensors");
  }
  const Dtype dtype = tensor.bits == 32 ? Dtype::float32 : Dtype::float64;
  Array array{tensor.data + tensor.byte_offset, dtype, tensor.ndim, {}, {}};
  for (Index axis = array.ndim - 1, packed = 1; axis >= 0; packed *= array.shape[axis--]) {
    array.shape[axis] = tensor.shape[axis];
    array.strides[axis] = tensor.strides ? tensor.strides[axis] : packed;
  }
  return array;
}

}  // namespace pylla

// An Array borrows the memory of a DLPack capsule, which the call keeps alive. Nothing is ever
// converted or copied, so a write always reaches the caller's tensor.
template <>
struct pybind11::detail::type_caster<pylla::Array> {
  PYBIND11_TYPE_CASTER(pylla::Array, const_name("CapsuleType"));

  bool load(handle source, bool) {
    if (!PyCapsule_IsValid(source.ptr(), "dltensor")) return false;
    const void* tensor = PyCapsule_GetPointer(source.ptr(), "dltensor");
    value = pylla::borrow(*static_cast<const pylla::DLTensor*>(tensor));
    return true;
  }
};
