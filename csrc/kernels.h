// What the bindings and the kernels agree on. module.cpp checks every shape and dtype, so a kernel
// may trust them. Inputs have any strides; outputs are contiguous and uninitialised.
#pragma once

#include <cstdint>
#include <span>

namespace pylla {

using Index = std::int64_t;

enum class Dtype { float32, float64 };

struct Array {
  static constexpr int kMaxDims = 6;
  void* data;
  Dtype dtype;
  int ndim;
  Index shape[kMaxDims];
  Index strides[kMaxDims];  // in elements
};

// A packed Jacobian: a [N, A] and g [N, C, G].
struct Factors {
  Array a, g;
};

// One block of a packed Jacobian, and the columns of a and g at which it starts.
struct Segment {
  Index T, I, O;
  Index a_start, g_start;

  // Its parameters.
  Index size() const { return I ? O * I : O; }
};
using Segments = std::span<const Segment>;

struct Convolution {
  int dims;
  Index kernel_size[3], stride[3], dilation[3], positions[3];
  Index groups, inputs;  // the entries of a patch, I
};

enum class Scheme { sgld, psgld, sghmc };

// The arguments of langevin_step, all contiguous. `memory` is unread under sgld.
struct Langevin {
  Array position, gradient, memory;
  const void* scale;  // [D], or null for ones
  std::uint64_t key;
  Scheme scheme;
  double step_size, decay, temperature, precision;
};

enum class Activation { tanh, sigmoid, relu };
enum class Head { gaussian, categorical, bernoulli };

// The arguments of perceptron_density. `position` is contiguous.
struct Perceptron {
  Array position, x, y;
  const void* precision;  // [P], or null for no prior
  std::span<const Index> widths;
  std::span<const Activation> activations;
  Head head;
  double gain;
};

// The arguments of nuts_step, all contiguous. kernels/nuts_step/layout.py explains their columns.
struct Nuts {
  struct Scalars {
    double transitions, tick, leaves, direction, energy, weight, subtree_weight, acceptance;
    double sample_log_prob, sample_energy, candidate_log_prob, candidate_energy;
    double step_size, centre, error, average, gain;
  };
  struct Statistics {
    double log_prob, energy, acceptance, divergent, nonfinite, num_steps;
  };
  // The rows of `vectors` before the stack.
  static constexpr Index kFixedRows = 7;

  Array position, log_prob, gradient, vectors, scalars, draws, statistics;
  std::uint64_t key;
  Index max_depth, thin;
  double target;
};

// The ops for one instruction set and one dtype of products. kernels/<op>/__init__.py defines each.
struct Kernels {
  void (*cross_gram)(const Factors& first, const Factors& second, bool symmetric, Segments,
                     const Array& out, int threads);
  void (*cross_gram_backward)(const Array& grad, const Factors& first, const Factors& second,
                              Segments, const Factors& out, int threads);
  void (*self_gram)(const Factors&, Segments, const Array& out, int threads);
  void (*self_gram_backward)(const Array& grad, const Factors&, Segments, const Factors& out,
                             int threads);
  void (*form_block)(const Array& a, const Array& g, const Convolution&, const Array& out,
                     int threads);
  void (*form_block_grad_a)(const Array& grad, const Array& g, const Convolution&, const Array& out,
                            int threads);
  void (*form_block_grad_g)(const Array& grad, const Array& a, const Convolution&, const Array& out,
                            int threads);
  void (*squared_sum)(const Array& a, const Array& g, const Convolution&, const Array& out,
                      int threads);
  void (*weighted_squares)(const Array& a, const Array& g, const Array& weights, const Convolution&,
                           const Array& out, int threads);
  void (*squared_norms)(const Array& a, const Array& g, const Convolution&, bool use_grams,
                        const Array& out, int threads);
  void (*gp_posterior)(const Array& chol, const Array& cross, const Array& prior, const Array& out,
                       int threads);
  void (*gp_posterior_backward)(const Array& grad, const Array& chol, const Array& cross,
                                const Array& grad_cross, const Array& solved, int threads);
  void (*decoupled_kl)(const Array& inner, const Array& kl, const Array& chol, int threads);
  void (*decoupled_kl_backward)(const Array& grad_kl, const Array& grad_chol, const Array& chol,
                                const Array& out, int threads);
  void (*langevin_step)(const Langevin&, const Array& position, const Array& memory, int threads);
  void (*nuts_step)(const Nuts&, const Array& out, int threads);
  void (*perceptron_density)(const Perceptron&, const Array& value, const Array& gradient,
                             int threads);
};

struct InstructionSet {
  Kernels float32, float64;
  // These multiply in float64 whatever their inputs.
  void (*factor_moments)(const Array& a, const Convolution&, const Array& out, int threads);
  void (*outer_sum)(const Factors&, Segments, const Array& out, int threads);
};

namespace baseline {
extern const InstructionSet kKernels;
}
namespace avx2 {
extern const InstructionSet kKernels;
}
namespace avx512 {
extern const InstructionSet kKernels;
}

}  // namespace pylla
