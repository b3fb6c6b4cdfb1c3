// A chain takes one block of examples at a time forward and back, so its activations stay in cache.
//
// They are [width, examples], with vectors along the examples: no width, however small, wastes a
// lane. A block is padded to whole strips, in which the padding's gradients are zero.
#pragma once

#include <cmath>

#include "algebra/product.h"
#include "ops/activations.h"

namespace pylla::PYLLA_ISA::perceptron {

constexpr int kStripVectors = 8;
template <class Real>
constexpr Index kStrip = kStripVectors * kLanes<Real>;
constexpr Index kExamples = 256;
// Up to this depth, a strip of a product's right side stays in the level-1 cache unpacked.
constexpr Index kShallow = 64;
// Fewer rows than this would leave most of a register tile idle.
constexpr Index kFewRows = 4;

// Calls body(j, v) for the place j of each vector in a row, which is the v-th of its strip.
template <class Real, class Body>
[[gnu::always_inline]] inline void along(Index cols, const Body& body) {
  for (Index j = 0; j < cols; j += kStrip<Real>) {
    unroll<kStripVectors>([&](int v) { body(j + v * kLanes<Real>, v); });
  }
}

// The sum of term(j) over those places.
template <class Real, class Term>
[[gnu::always_inline]] inline Real sum_along(Index cols, const Term& term) {
  Vector<Real> sums[4] = {};
  along<Real>(cols, [&](Index j, int v) { sums[v % 4] += term(j); });
  return sum_lanes<Real>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Calls put(i, j, vector) for each vector of weights · a, for weights [rows, a.rows] with flat
// axes. A deep product passes through `out`, which has its shape.
template <class Real, class Put>
[[gnu::noinline]] void multiply(const Matrix& weights, const Dense<Real> a, const Dense<Real> out,
                                int threads, const Put put) {
  if (a.rows > kShallow && out.rows >= kFewRows) {
    parallel_product<Real>(weights, a.matrix().transposed(), out, Start::zero, threads);
    for (Index i = 0; i < out.rows; ++i) {
      along<Real>(out.cols, [&](Index j, int) { put(i, j, load(out[i] + j)); });
    }
    return;
  }
  const Real* const first = static_cast<const Real*>(weights.data);
  const Index down = weights.rows.stride(), across = weights.cols.stride();
  for (Index j = 0; j < out.cols; j += kStrip<Real>) {
    for (Index i = 0; i < out.rows; ++i) {
      const Real *w = first + i * down, *from = a.data + j;
      Vector<Real> sums[kStripVectors];
      unroll<kStripVectors>([&](int v) { sums[v] = *w * load(from + v * kLanes<Real>); });
      for (Index k = 1; k < a.rows; ++k) {
        w += across, from += a.stride;
        unroll<kStripVectors>([&](int v) { sums[v] += *w * load(from + v * kLanes<Real>); });
      }
      unroll<kStripVectors>([&](int v) { put(i, j + v * kLanes<Real>, sums[v]); });
    }
  }
}

// out += g aᵀ by dot products, Down × Across at a time. Rows past the end repeat the last.
template <int Down, int Across, class Real>
[[gnu::noinline]] void add_dots(const Dense<Real> g, const Dense<Real> a, const Dense<Real> out) {
  for (Index o = 0; o < g.rows; o += Down) {
    for (Index i = 0; i < a.rows; i += Across) {
      const Real *left[Down], *right[Across];
      unroll<Down>([&](int r) { left[r] = g[std::min(o + r, g.rows - 1)]; });
      unroll<Across>([&](int c) { right[c] = a[std::min(i + c, a.rows - 1)]; });
      Tile<Real, Across, Down> tile;
      for (Index j = 0; j < g.cols; j += kLanes<Real>) {
        tile.for_each(
            [&](int r, int c) { tile.sums[r][c] += load(left[r] + j) * load(right[c] + j); });
      }
      tile.for_each([&](int r, int c) {
        if (o + r < g.rows && i + c < a.rows) out[o + r][i + c] += sum_lanes<Real>(tile.sums[r][c]);
      });
    }
  }
}

// out += g aᵀ.
template <class Real>
void add_products(const Dense<Real>& g, const Dense<Real>& a, const Dense<Real>& out, int threads) {
  if (g.rows < kFewRows) return add_dots<1, 4>(g, a, out);
  if (a.rows <= kLanes<Real>) return add_dots<2, 4>(g, a, out);
  parallel_product<Real>(g, a, out, Start::output, threads);
}

// Copies these examples of `from` [N, width] into the first columns of `to`, and zeroes the others.
template <class Real>
void read_examples(const Array& from, Range examples, const Dense<Real>& to) {
  to.block({0, to.rows}, {examples.count, to.cols - examples.count}).fill(0);
  read(as_matrix(from, 1).row_block(examples).transposed(),
       to.block({0, to.rows}, {0, examples.count}));
}

// The log-likelihood of the first n examples. It leaves its gradient, times `gain`, in f.
template <class Real>
double fit(Head head, const Dense<Real>& f, const Dense<Real>& y, Index n, Real gain) {
  using Reals = Vector<Real>;
  double total = 0;
  for (Index j = 0; j < n; j += kLanes<Real>) {
    const Index lanes = std::min(kLanes<Real>, n - j);
    const auto each_output = [&](const auto& body) {
      for (Index c = 0; c < f.rows; ++c) body(f[c] + j, load(f[c] + j), load(y[c] + j));
    };
    Reals terms{};
    if (head == Head::gaussian) {
      each_output([&](Real* to, Reals z, Reals t) {
        terms -= (t - z) * (t - z) / 2;
        store(to, gain * (t - z));
      });
    } else if (head == Head::bernoulli) {
      each_output([&](Real* to, Reals z, Reals t) {
        const Reals small = Exponential<Real>([&](int) { return z < 0 ? z : -z; }).value();
        terms += (z < 0 ? t : t - 1) * z;
        for (Index i = 0; i < lanes; ++i) total -= std::log1p(small[i]);
        store(to, gain * (t - (z < 0 ? small : Reals{} + 1) / (1 + small)));
      });
    } else {
      Reals top = load(f.data + j), sum{}, mass{};
      each_output([&](Real*, Reals z, Reals) { top = z > top ? z : top; });
      each_output([&](Real* to, Reals z, Reals t) {
        const Reals e = Exponential<Real>([&](int) { return z - top; }).value();
        terms += t * (z - top), sum += e, mass += t;
        store(to, e);
      });
      for (Index i = 0; i < lanes; ++i) total -= mass[i] * std::log(sum[i]);
      each_output([&](Real* to, Reals e, Reals t) { store(to, gain * (t - mass / sum * e)); });
    }
    for (Index i = 0; i < lanes; ++i) total += terms[i];
  }
  f.block({0, f.rows}, {n, f.cols - n}).fill(0);
  return total;
}

// The prior's log-density. Its gradient is what the likelihood's is then added to.
template <class Real>
double start(const Real* weights, const Real* precision, Index P, Real* gradient) {
  if (!precision) return std::fill_n(gradient, P, 0), 0;
  double total = 0;
  Index at = 0;
  for (; at + kStrip<Real> <= P; at += kStrip<Real>) {
    total += sum_along<Real>(kStrip<Real>, [&](Index j) {
      const Vector<Real> w = load(weights + at + j), pull = -load(precision + at + j) * w;
      store(gradient + at + j, pull);
      return pull * w;
    });
  }
  for (; at < P; ++at) total += (gradient[at] = -precision[at] * weights[at]) * weights[at];
  return total / 2;
}

// One chain's log-density, and its gradient [P].
template <class Real>
double chain(const Perceptron& net, Real* weights, Real* gradient, int threads) {
  const auto widths = net.widths;
  const Index L = widths.size() - 1, P = net.position.shape[1];
  Index units = 0, widest = 0;
  for (const Index width : widths) units += width;
  for (const Index width : widths.subspan(1)) widest = std::max(widest, width);
  // Each layer's input, the outputs, the targets, and the gradient that is being passed back.
  const Scratch<Real> memory(units + widths[L] + widest, kExamples);
  const double prior = start(weights, static_cast<const Real*>(net.precision), P, gradient);
  double total = 0;

  for (const Range examples : Blocks(net.x.shape[0], kExamples, kStrip<Real>)) {
    const Index cols = round_up(examples.count, kStrip<Real>);
    const auto rows = [&](Index first, Index count) {
      return memory.block({first, count}, {0, cols});
    };
    read_examples(net.x, examples, rows(0, widths[0]));
    read_examples(net.y, examples, rows(units, widths[L]));
    // The layer's first row in `memory`, and its first weight.
    Index row = 0, at = 0;
    for (Index l = 0; l < L; ++l) {
      const Index I = widths[l], O = widths[l + 1];
      const Dense<Real> z = rows(row + I, O);
      multiply<Real>(Dense<Real>{weights + at, O, I, I}, rows(row, I), z, threads,
                     [z](Index o, Index j, Vector<Real> sum) { store(z[o] + j, sum); });
      const Real* const bias = weights + at + O * I;
      if (l + 1 == L) {
        for (Index o = 0; o < O; ++o) {
          along<Real>(cols, [&](Index j, int) { store(z[o] + j, load(z[o] + j) + bias[o]); });
        }
      } else {
        with_activation<Real>(net.activations[l], [&](auto activation) {
          for (Index o = 0; o < O; ++o) {
            for (Index j = 0; j < cols; j += kTogether * kLanes<Real>) {
              activation.apply(z[o] + j, bias[o]);
            }
          }
        });
      }
      row += I, at += O * I + O;
    }
    total +=
        fit<Real>(net.head, rows(row, widths[L]), rows(units, widths[L]), examples.count, net.gain);
    // A layer's gradient takes the place of its activations.
    for (Index l = L - 1; l >= 0; --l) {
      const Index I = widths[l], O = widths[l + 1];
      row -= I, at -= O * I + O;
      const Dense<Real> a = rows(row, I), g = rows(row + I, O);
      add_products<Real>(g, a, {gradient + at, O, I, I}, threads);
      for (Index o = 0; o < O; ++o) {
        gradient[at + O * I + o] += sum_along<Real>(cols, [&](Index j) { return load(g[o] + j); });
      }
      if (!l) break;
      const Matrix back = Dense<Real>{weights + at, O, I, I}.matrix().transposed();
      with_activation<Real>(net.activations[l - 1], [&](auto activation) {
        const auto put = [=](Index i, Index j, Vector<Real> sum) {
          store(a[i] + j, activation.pull(sum, load(a[i] + j)));
        };
        multiply<Real>(back, g, rows(units + widths[L], I), threads, put);
      });
    }
  }
  return prior + net.gain * total;
}

// Threads share the chains, or each large product where there are too few chains to go round.
template <class Real>
void density(const Perceptron& net, const Array& value, const Array& gradient, int threads) {
  const Dense<Real> weights = as_dense<Real>(net.position, 1), out = as_dense<Real>(gradient, 1);
  const bool shared = 2 * weights.rows <= threads && weights.cols > kShallow * kShallow;
  const double work = 3.0 * weights.rows * weights.cols * net.x.shape[0];
  parallel_for(weights.rows, shared ? 1 : threads_for(work, threads), [&](Index s) {
    static_cast<double*>(value.data)[s] = chain(net, weights[s], out[s], shared ? threads : 1);
  });
}

}  // namespace pylla::PYLLA_ISA::perceptron
