// pylla._native: checks each op's arguments and runs it on the selected instruction set. A function
// takes the op's arguments, then its outputs, then the number of threads.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <optional>

#include "arguments.h"

namespace py = pybind11;

namespace pylla {
namespace {

struct Build {
  std::string name;
  const InstructionSet* kernels;
};

// Those that this processor runs, widest first.
const std::vector<Build> kBuilds = [] {
  std::vector<Build> builds;
#ifdef PYLLA_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
      builds.push_back({"avx512", &avx512::kKernels});
    }
    builds.push_back({"avx2", &avx2::kKernels});
  }
#endif
  builds.push_back({"baseline", &baseline::kKernels});
  return builds;
}();

std::atomic<const Build*> selected = &kBuilds.front();

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : kBuilds) names.push_back(build.name);
  return names;
}

void select_instruction_set(const std::string& name) {
  std::string choices;
  for (const Build& build : kBuilds) {
    if (build.name == name) return selected.store(&build);
    choices += (choices.empty() ? "'" : ", '") + build.name + "'";
  }
  throw py::value_error("the instruction set must be one that this processor runs, " + choices +
                        ", got '" + name + "'");
}

const InstructionSet& instruction_set(int threads) {
  require(threads >= 1, "threads must be positive");
  return *selected.load()->kernels;
}

// The kernels whose products are in this array's dtype.
const Kernels& kernels_for(const Array& array, int threads) {
  const InstructionSet& kernels = instruction_set(threads);
  return array.dtype == Dtype::float32 ? kernels.float32 : kernels.float64;
}

Factors gradients_of(const Factors& factors, const Array& grad_a, const Array& grad_g) {
  Check{"grad_a", grad_a}.shape(shape_of(factors.a)).contiguous();
  Check{"grad_g", grad_g}.shape(shape_of(factors.g)).contiguous();
  return {grad_a, grad_g};
}

void cross_gram(Array a1, Array g1, std::optional<Array> a2, std::optional<Array> g2,
                const Sizes& layout, Array out, int threads) {
  require(a2.has_value() == g2.has_value(), "cross_gram takes both of a2 and g2, or neither");
  const Factors first{a1, g1}, second{a2.value_or(a1), g2.value_or(g1)};
  const auto segments = parse_segments(layout, first);
  parse_segments(layout, second);
  const Index M = second.g.shape[0], D = second.g.shape[1];
  Check{"out", out}.shape({g1.shape[0], g1.shape[1], M, D}).contiguous();
  kernels_for(out, threads).cross_gram(first, second, !a2, segments, out, threads);
}

void cross_gram_backward(Array grad, Array a1, Array g1, Array a2, Array g2, const Sizes& layout,
                         Array grad_a, Array grad_g, int threads) {
  const Factors first{a1, g1}, second{a2, g2}, out = gradients_of(first, grad_a, grad_g);
  const auto segments = parse_segments(layout, first);
  parse_segments(layout, second);
  Check{"grad", grad}.shape({g1.shape[0], g1.shape[1], g2.shape[0], g2.shape[1]});
  kernels_for(grad, threads).cross_gram_backward(grad, first, second, segments, out, threads);
}

void self_gram(Array a, Array g, const Sizes& layout, Array out, int threads) {
  const auto segments = parse_segments(layout, {a, g});
  Check{"out", out}.marginals(g.shape[0], g.shape[1]).contiguous();
  kernels_for(out, threads).self_gram({a, g}, segments, out, threads);
}

void self_gram_backward(Array grad, Array a, Array g, const Sizes& layout, Array grad_a,
                        Array grad_g, int threads) {
  const Factors factors{a, g}, out = gradients_of(factors, grad_a, grad_g);
  const auto segments = parse_segments(layout, factors);
  Check{"grad", grad}.marginals(g.shape[0], g.shape[1]);
  kernels_for(grad, threads).self_gram_backward(grad, factors, segments, out, threads);
}

void form_block(Array a, Array g, const Sizes& kernel_size, const Sizes& stride,
                const Sizes& dilation, Index groups, Array out, int threads) {
  const auto convolution = parse_block(a, g, out, kernel_size, stride, dilation, groups);
  Check{"out", out}.contiguous();
  kernels_for(out, threads).form_block(a, g, convolution, out, threads);
}

void form_block_grad_a(Array grad, Array g, const Sizes& kernel_size, const Sizes& stride,
                       const Sizes& dilation, Index groups, Array out, int threads) {
  const auto convolution = parse_block(out, g, grad, kernel_size, stride, dilation, groups);
  Check{"out", out}.contiguous();
  kernels_for(out, threads).form_block_grad_a(grad, g, convolution, out, threads);
}

void form_block_grad_g(Array grad, Array a, const Sizes& kernel_size, const Sizes& stride,
                       const Sizes& dilation, Index groups, Array out, int threads) {
  const auto convolution = parse_block(a, out, grad, kernel_size, stride, dilation, groups);
  Check{"out", out}.contiguous();
  kernels_for(out, threads).form_block_grad_g(grad, a, convolution, out, threads);
}

void squared_sum(Array a, Array g, const Sizes& kernel_size, const Sizes& stride,
                 const Sizes& dilation, Index groups, Array out, int threads) {
  const auto convolution = parse_convolution(a, kernel_size, stride, dilation, groups);
  check_outputs(g, a, convolution);
  Check{"out", out}.shape({g.shape[2], convolution.inputs}).float64().contiguous();
  kernels_for(a, threads).squared_sum(a, g, convolution, out, threads);
}

void weighted_squares(Array a, Array g, Array weights, const Sizes& kernel_size,
                      const Sizes& stride, const Sizes& dilation, Index groups, Array out,
                      int threads) {
  const auto convolution = parse_convolution(a, kernel_size, stride, dilation, groups);
  check_outputs(g, a, convolution);
  Check{"weights", weights}.shape({g.shape[2], convolution.inputs}).dtype(a);
  Check{"out", out}.shape({g.shape[0], g.shape[1]}).dtype(a).contiguous();
  kernels_for(a, threads).weighted_squares(a, g, weights, convolution, out, threads);
}

void squared_norms(Array a, Array g, const Sizes& kernel_size, const Sizes& stride,
                   const Sizes& dilation, Index groups, bool use_grams, Array out, int threads) {
  const auto convolution = parse_convolution(a, kernel_size, stride, dilation, groups);
  check_outputs(g, a, convolution);
  Check{"out", out}.shape({g.shape[0], g.shape[1]}).dtype(a).contiguous();
  kernels_for(a, threads).squared_norms(a, g, convolution, use_grams, out, threads);
}

void factor_moments(Array a, const Sizes& kernel_size, const Sizes& stride, const Sizes& dilation,
                    Index groups, Array out, int threads) {
  const auto convolution = parse_convolution(a, kernel_size, stride, dilation, groups);
  Check{"out", out}.shape({groups, convolution.inputs, convolution.inputs}).float64().contiguous();
  instruction_set(threads).factor_moments(a, convolution, out, threads);
}

void outer_sum(Array a, Array g, const Sizes& layout, Array out, int threads) {
  const auto segments = parse_segments(layout, {a, g});
  Index P = 0;
  for (const Segment& segment : segments) {
    require(segment.T == 1, "outer_sum needs T = 1 in every segment");
    P += segment.size();
  }
  Check{"out", out}.shape({P, P}).float64().contiguous();
  instruction_set(threads).outer_sum({a, g}, segments, out, threads);
}

void check_system(const Array& chol, const Array& cross) {
  Check{"cross", cross}.dims(3);
  Check{"chol", chol}.shape({cross.shape[2], cross.shape[2]}).dtype(cross);
}

void gp_posterior(Array chol, Array cross, Array prior, Array out, int threads) {
  check_system(chol, cross);
  Check{"prior", prior}.marginals(cross.shape[0], cross.shape[1]).dtype(cross);
  Check{"out", out}.shape(shape_of(prior)).dtype(cross).contiguous();
  kernels_for(out, threads).gp_posterior(chol, cross, prior, out, threads);
}

void gp_posterior_backward(Array grad, Array chol, Array cross, Array grad_cross, Array solved,
                           int threads) {
  check_system(chol, cross);
  Check{"grad", grad}.marginals(cross.shape[0], cross.shape[1]).dtype(cross);
  Check{"grad_cross", grad_cross}.shape(shape_of(cross)).dtype(cross).contiguous();
  Check{"solved", solved}.shape(shape_of(cross)).dtype(cross).contiguous();
  kernels_for(grad, threads).gp_posterior_backward(grad, chol, cross, grad_cross, solved, threads);
}

void decoupled_kl(Array inner, Array kl, Array chol, int threads) {
  Check{"inner", inner}.dims(2).shape({inner.shape[0], inner.shape[0]});
  Check{"kl", kl}.dims(0).dtype(inner);
  Check{"chol", chol}.shape(shape_of(inner)).dtype(inner).contiguous();
  kernels_for(inner, threads).decoupled_kl(inner, kl, chol, threads);
}

void decoupled_kl_backward(Array grad_kl, Array grad_chol, Array chol, Array out, int threads) {
  Check{"chol", chol}.dims(2).shape({chol.shape[0], chol.shape[0]});
  Check{"grad_kl", grad_kl}.dims(0).dtype(chol);
  Check{"grad_chol", grad_chol}.shape(shape_of(chol)).dtype(chol);
  Check{"out", out}.shape(shape_of(chol)).dtype(chol).contiguous();
  kernels_for(out, threads).decoupled_kl_backward(grad_kl, grad_chol, chol, out, threads);
}

void check_like(const char* name, const Array& array, const Array& position) {
  Check{name, array}.shape(shape_of(position)).dtype(position).contiguous();
}

void langevin_step(Array position, Array gradient, Array memory, std::optional<Array> scale,
                   std::int64_t key, int scheme, double step_size, double decay, double temperature,
                   double precision, Array out, Array out_memory, int threads) {
  require(0 <= scheme && scheme <= static_cast<int>(Scheme::sghmc), "scheme must be 0, 1 or 2");
  Check{"position", position}.dims(2).contiguous();
  check_like("gradient", gradient, position);
  check_like("out", out, position);
  if (Scheme(scheme) != Scheme::sgld) {
    check_like("memory", memory, position);
    check_like("out_memory", out_memory, position);
  }
  if (scale) Check{"scale", *scale}.shape({position.shape[1]}).dtype(position).contiguous();
  const Langevin step{position,           gradient,       memory,    scale ? scale->data : nullptr,
                      std::uint64_t(key), Scheme(scheme), step_size, decay,
                      temperature,        precision};
  kernels_for(position, threads).langevin_step(step, out, out_memory, threads);
}

void nuts_step(Array position, Array log_prob, Array gradient, Array vectors, Array scalars,
               Array draws, Array statistics, std::int64_t key, Index thin, double target,
               Array out, int threads) {
  constexpr Index kScalars = sizeof(Nuts::Scalars) / 8, kStatistics = sizeof(Nuts::Statistics) / 8;
  Check{"position", position}.dims(2).contiguous();
  const Index K = position.shape[0], D = position.shape[1];
  check_like("gradient", gradient, position);
  check_like("out", out, position);
  Check{"log_prob", log_prob}.shape({K}).contiguous();
  Check{"vectors", vectors}.dims(3).shape({K, vectors.shape[1], D}).dtype(position).contiguous();
  Check{"scalars", scalars}.shape({K, kScalars}).float64().contiguous();
  Check{"draws", draws}.dims(3).shape({K, draws.shape[1], D}).dtype(position).contiguous();
  Check{"statistics", statistics}.shape({K, draws.shape[1], kStatistics}).float64().contiguous();
  const Index max_depth = (vectors.shape[1] - Nuts::kFixedRows) / 3 - 1;
  require(1 <= max_depth && max_depth <= 30, "vectors must hold a stack of depth 1 to 30");
  require(thin >= 1 && draws.shape[1] >= 1, "thin and the number of draws must be positive");
  const Nuts step{position,   log_prob,           gradient,  vectors, scalars, draws,
                  statistics, std::uint64_t(key), max_depth, thin,    target};
  kernels_for(position, threads).nuts_step(step, out, threads);
}

void perceptron_density(Array position, Array x, Array y, std::optional<Array> precision,
                        const Sizes& widths, const Sizes& codes, int head, double gain, Array value,
                        Array gradient, int threads) {
  require(widths.size() == codes.size() + 2, "each hidden layer must have one activation");
  require(0 <= head && head <= static_cast<int>(Head::bernoulli), "head must be 0, 1 or 2");
  std::vector<Activation> activations;
  for (const Index code : codes) {
    require(0 <= code && code <= Index(Activation::relu), "an activation must be 0, 1 or 2");
    activations.push_back(Activation(code));
  }
  Check{"position", position}.dims(2).contiguous();
  Index left = position.shape[1];
  for (std::size_t l = 1; l < widths.size(); ++l) {
    const Index I = widths[l - 1], O = widths[l];
    require(I >= 1 && O >= 1 && I < left / O, "the widths must be positive, and fit the position");
    left -= O * (I + 1);
  }
  require(!left, "the position has more weights than the layers");
  Check{"x", x}.dims(2).shape({x.shape[0], widths.front()}).dtype(position);
  Check{"y", y}.shape({x.shape[0], widths.back()}).dtype(position);
  if (precision) {
    Check{"precision", *precision}.shape({position.shape[1]}).dtype(position).contiguous();
  }
  Check{"value", value}.shape({position.shape[0]}).float64().contiguous();
  check_like("gradient", gradient, position);
  const void* const prior = precision ? precision->data : nullptr;
  const Perceptron net{position, x, y, prior, widths, activations, Head(head), gain};
  kernels_for(position, threads).perceptron_density(net, value, gradient, threads);
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  m.def("instruction_sets", instruction_sets);
  m.def("selected_instruction_set", [] { return selected.load()->name; });
  m.def("select_instruction_set", select_instruction_set);

  const py::call_guard<py::gil_scoped_release> without_gil;
  m.def("cross_gram", cross_gram, without_gil);
  m.def("cross_gram_backward", cross_gram_backward, without_gil);
  m.def("self_gram", self_gram, without_gil);
  m.def("self_gram_backward", self_gram_backward, without_gil);
  m.def("form_block", form_block, without_gil);
  m.def("form_block_grad_a", form_block_grad_a, without_gil);
  m.def("form_block_grad_g", form_block_grad_g, without_gil);
  m.def("squared_sum", squared_sum, without_gil);
  m.def("weighted_squares", weighted_squares, without_gil);
  m.def("squared_norms", squared_norms, without_gil);
  m.def("factor_moments", factor_moments, without_gil);
  m.def("outer_sum", outer_sum, without_gil);
  m.def("gp_posterior", gp_posterior, without_gil);
  m.def("gp_posterior_backward", gp_posterior_backward, without_gil);
  m.def("decoupled_kl", decoupled_kl, without_gil);
  m.def("decoupled_kl_backward", decoupled_kl_backward, without_gil);
  m.def("langevin_step", langevin_step, without_gil);
  m.def("nuts_step", nuts_step, without_gil);
  m.def("perceptron_density", perceptron_density, without_gil);
}

}  // namespace pylla
