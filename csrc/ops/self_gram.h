// K[n, c, d] = Σ_segments ⟨g[n, c], A g[n, d]⟩, with A = a[n] a[n]ᵀ [T, T] mixing the positions.
#pragma once

#include "algebra/small.h"
#include "ops/segments.h"

namespace pylla::PYLLA_ISA {

// One segment of some examples, in Real and with padded rows: a [(n, t), I] and g [(n, c, t), O].
template <class Real>
class Examples {
 public:
  Examples(const Factors& factors, const Segment& segment, Range examples)
      : T_(segment.T),
        C_(factors.g.shape[1]),
        a_(a_of(factors, segment, examples)),
        g_(g_of(factors, segment, examples)) {}

  Dense<Real> a(Index n) const { return a_.row_block({n * T_, T_}); }
  Dense<Real> g(Index n) const { return g_.row_block({n * C_ * T_, C_ * T_}); }

  // A [T, T], which for a dense segment is 1.
  void input_gram(Index n, const Dense<Real>& out) const {
    if (T_ > 1) return symmetric_dots(a(n), a(n), out);
    out[0][0] = a_.cols ? dot(a_[n], a_[n], a_.cols) : 1;
  }

  void write_to(const Factors& factors, const Segment& segment, Range examples) const {
    write(a_, a_of(factors, segment, examples));
    write(g_, g_of(factors, segment, examples));
  }

 private:
  Matrix a_of(const Factors& factors, const Segment& segment, Range examples) const {
    return inputs_of(factors, segment).row_block(examples * T_);
  }
  Matrix g_of(const Factors& factors, const Segment& segment, Range examples) const {
    return outputs_of(factors, segment).row_block(examples * (C_ * T_));
  }

  Index T_, C_;
  Copy<Real> a_, g_;
};

// [(c, t), O] seen as [c, (t, O)]. The padding between positions is zero, so it can take part.
template <class Real>
Dense<Real> by_output(const Dense<Real>& g, Index C, Index T) {
  return {g.data, C, (T - 1) * g.stride + g.cols, T * g.stride};
}

// Calls body(examples) on blocks small enough for the cache.
template <class Real, class Body>
void for_example_blocks(const Factors& factors, Segments segments, bool diagonal, int threads,
                        const Body& body) {
  const Index N = factors.g.shape[0], C = factors.g.shape[1];
  Index widest = 1;
  double work = 0;
  for (const Segment& s : segments) {
    const Index size = s.T * (s.I + C * s.O);
    widest = std::max(widest, size);
    work += size * (8.0 + s.T + (diagonal ? 0 : C));  // copying an element costs about 8
  }
  threads = threads_for(N * work, threads);
  const Blocks blocks(N, (32 << 10) / (widest * sizeof(Real)), 1, threads);
  parallel_for(blocks.count(), threads, [&](Index task) { body(blocks[task]); });
}

template <class Real>
void self_gram(const Factors& factors, Segments segments, const Array& out, int threads) {
  const Index C = factors.g.shape[1];
  const bool diagonal = out.ndim == 2;
  for_example_blocks<Real>(factors, segments, diagonal, threads, [&](Range examples) {
    const Dense<Real> grams = as_dense<Real>(out, 2).row_block(examples * C);
    grams.fill(0);
    for (const Segment& segment : segments) {
      const Index T = segment.T;
      const Examples<Real> block(factors, segment, examples);
      const Scratch<Real> input_gram(T, T), mixed(T > 1 ? C * T : 0, segment.O);
      for (Index n = 0; n < examples.count; ++n) {
        block.input_gram(n, input_gram);
        for (Index c = 0; T > 1 && c < C; ++c) {
          mix_rows(input_gram, block.g(n).row_block({c * T, T}), mixed.row_block({c * T, T}));
        }
        const Real scale = T > 1 ? 1 : input_gram[0][0];
        const Dense<Real> left = by_output(block.g(n), C, T);
        const Dense<Real> right = T > 1 ? by_output(mixed, C, T) : left;
        const Dense<Real> gram = grams.row_block({n * C, C});
        if (diagonal) {
          for (Index c = 0; c < C; ++c) gram[c][0] += scale * dot(left[c], right[c], left.cols);
        } else {
          add_lower_dots(scale, left, right, gram);
        }
      }
    }
    for (Index n = 0; !diagonal && n < examples.count; ++n) mirror(grams.row_block({n * C, C}));
  });
}

// With h[c] = Σ_d (grad + gradᵀ)[c, d] g[d]:  grad_g[c] = A h[c],  grad_a = (Σ_c g[c] h[c]ᵀ) a.
// Each example's gradients replace its copy of the factors.
template <class Real>
void self_gram_backward(const Array& grad, const Factors& factors, Segments segments,
                        const Factors& out, int threads) {
  const Index C = factors.g.shape[1];
  const bool diagonal = grad.ndim == 2;
  for_example_blocks<Real>(factors, segments, diagonal, threads, [&](Range examples) {
    const Copy<Real> weights(as_matrix(grad, 2).row_block(examples * C));
    for (Index n = 0; !diagonal && n < examples.count; ++n) {
      add_transpose<Real>(1, weights.row_block({n * C, C}), weights.row_block({n * C, C}));
    }
    for (const Segment& segment : segments) {
      const Index T = segment.T;
      const Examples<Real> block(factors, segment, examples);
      const Scratch<Real> input_gram(T, T), output_gram(T, T);
      const Scratch<Real> h(C * T, segment.O), grad_a(T, segment.I);
      for (Index n = 0; n < examples.count; ++n) {
        const Dense<Real> from = by_output(block.g(n), C, T), to = by_output(h, C, T);
        const Dense<Real> weight = weights.row_block({n * C, C});
        if (diagonal) {
          for (Index c = 0; c < C; ++c) scale_row(2 * weight[c][0], from[c], from.cols, to[c]);
        } else {
          mix_rows(weight, from, to);
        }
        block.input_gram(n, input_gram);
        output_gram.fill(0);
        for (Index c = 0; c < C; ++c) {
          const Dense<Real> g_c = block.g(n).row_block({c * T, T}), h_c = h.row_block({c * T, T});
          if (segment.I) add_lower_dots<Real>(1, g_c, h_c, output_gram);
          mix_rows(input_gram, h_c, g_c);
        }
        mirror(output_gram);
        mix_rows(output_gram, block.a(n), grad_a);
        std::copy(grad_a[0], grad_a[T], block.a(n).data);
      }
      block.write_to(out, segment, examples);
    }
  });
}

}  // namespace pylla::PYLLA_ISA
