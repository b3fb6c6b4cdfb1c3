// Long sums into a float64 matrix, shared among threads in a fixed order.
#pragma once

#include "algebra/copy.h"

namespace pylla::PYLLA_ISA {

// The sum of many terms, each of the size of `out`. A small result has too few blocks to keep the
// threads busy, so each thread sums a share of the terms into a copy of its own.
class SharedSum {
 public:
  static constexpr Index kSmall = 1 << 17;

  SharedSum(const Dense<double>& out, Index terms, int threads)
      : out_(out),
        threads_(threads),
        shares_(terms, terms, 1, out.rows * out.cols <= kSmall ? threads : 1) {}

  // How many threads each share has, among which to divide the blocks of the result.
  Index threads_each() const { return ceil_div(threads_, std::max<Index>(shares_.count(), 1)); }

  // Calls add(block, terms, sums), which adds that block of those terms to `sums`.
  template <class Body>
  void run(Index blocks, const Body& add_terms) const {
    const Index count = shares_.count();
    const Scratch<double> copies(std::max<Index>(count - 1, 0) * out_.rows, out_.cols);
    const auto sums = [&](Index share) {
      return share ? copies.row_block({(share - 1) * out_.rows, out_.rows}) : out_;
    };
    const Blocks rows(out_.rows, out_.rows, 1, threads_);
    parallel_for(rows.count(), threads_, [&](Index task) {
      for (Index share = 0; share < std::max<Index>(count, 1); ++share) {
        sums(share).row_block(rows[task]).fill(0);
      }
    });
    parallel_for(blocks * count, threads_, [&](Index task) {
      add_terms(task / count, shares_[task % count], sums(task % count));
    });
    for (Index share = 1; share < count; ++share) {
      for (Index i = 0; i < out_.rows; ++i) add(sums(share)[i], out_.cols, out_[i]);
    }
  }

 private:
  Dense<double> out_;
  int threads_;
  Blocks shares_;
};

}  // namespace pylla::PYLLA_ISA
