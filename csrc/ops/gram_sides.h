// The two sides of a cross Gram, and the Gram of their inputs.
#pragma once

#include "algebra/product.h"
#include "ops/segments.h"

namespace pylla::PYLLA_ISA {

// Some of a Jacobian's rows (n, c), which need not start or end with an example.
struct Side {
  const Factors& factors;
  Range rows;

  Index C() const { return factors.g.shape[1]; }
  Range examples() const {
    return {rows.first / C(), ceil_div(rows.end(), C()) - rows.first / C()};
  }
  Side operator[](Range part) const { return {factors, {rows.first + part.first, part.count}}; }

  // a [(n, t), I] and g [(n, c, t), O].
  Matrix a(const Segment& s) const { return inputs_of(factors, s).row_block(examples() * s.T); }
  Matrix g(const Segment& s) const { return outputs_of(factors, s).row_block(rows * s.T); }

  // Calls body(n, rows) for each example, both counted from the start of this side.
  template <class Body>
  void for_each_example(const Body& body) const {
    const Index outputs = C();
    for (Index n = 0, at = 0, end = outputs - rows.first % outputs; at < rows.count; ++n) {
      body(n, Range{at, std::min(end, rows.count) - at});
      at = end;
      end += outputs;
    }
  }
};

// A [(n, t), (m, u)] = a₁ a₂ᵀ of one segment, indexed as [(n, c, t), (m, d, u)].
template <class Real>
class InputGram {
 public:
  InputGram(const Side& first, const Side& second, const Segment& segment, Triangle part)
      : repeated_(first.examples().count * segment.T, second.rows.count * segment.T),
        rows_(round_up(first.rows.count * segment.T, kTileRows)) {
    const Index T = segment.T;
    std::fill_n(rows_.data(), round_up(first.rows.count * T, kTileRows), repeated_[0]);
    first.for_each_example([&](Index n, Range rows) {
      for (Index i = rows.first; i < rows.end(); ++i) {
        for (Index t = 0; t < T; ++t) rows_[i * T + t] = repeated_[n * T + t];
      }
    });

    const Matrix a1 = first.a(segment), a2 = second.a(segment);
    if (second.C() == 1) {
      product<Real>(a1, a2, repeated_.matrix().only(part), Start::zero);
      return;
    }
    const Scratch<Real> gram(a1.rows.count, a2.rows.count);
    product<Real>(a1, a2, gram, Start::zero);
    for (Index i = 0; i < gram.rows; ++i) {
      second.for_each_example([&, from = gram[i], to = repeated_[i]](Index m, Range cols) {
        if (T == 1) std::fill_n(to + cols.first, cols.count, from[m]);
        for (Index j = cols.first; T > 1 && j < cols.end(); ++j)
          convert(from + m * T, T, to + j * T);
      });
    }
  }

  const Real* operator[](Index row) const { return rows_[row]; }

  // Weights a product's tiles by A.
  auto epilogue() const {
    return [rows = rows_.data()](Vector<Real> out, Vector<Real> sums, Index i, Index j) {
      return out + sums * load(rows[i] + j);
    };
  }

 private:
  Scratch<Real> repeated_;
  Buffer<const Real*> rows_;
};

inline double gram_multiply_adds(const Factors& first, const Factors& second, Segments segments) {
  const double outputs = 1.0 * first.g.shape[1] * second.g.shape[1];
  double each = 0;
  for (const Segment& s : segments) each += 1.0 * s.T * s.T * (s.I + outputs * s.O);
  return each * first.g.shape[0] * second.g.shape[0];
}

}  // namespace pylla::PYLLA_ISA
