// One leaf of each chain's NUTS tree. kernels/nuts_step/__init__.py describes the algorithm.
#pragma once

#include <limits>

#include "algebra/range.h"
#include "ops/philox.h"
#include "runtime.h"

namespace pylla::PYLLA_ISA {

template <class Real>
class NutsChain {
 public:
  NutsChain(const Nuts& nuts, Index chain)
      : nuts_(nuts),
        chain_(chain),
        D_(nuts.position.shape[1]),
        s_(static_cast<Nuts::Scalars*>(nuts.scalars.data)[chain]),
        momentum_(of_chain(nuts.vectors, nuts.vectors.shape[1])),
        here_{of_chain(nuts.position), of_chain(nuts.gradient)},
        other_{row(1), row(2)},
        candidate_{row(3), row(4)},
        sample_{row(5), row(6)} {}

  void advance(const Array& next) {
    // These index memory, so a state that no call could have left is passed over.
    const bool valid = s_.transitions >= 0 && s_.transitions < 0x1p53 && s_.leaves >= 0 &&
                       s_.leaves < double(Index{1} << nuts_.max_depth);
    if (valid && !finished()) {
      tick_ = static_cast<Index>(s_.tick++);
      const auto [leaf, subtree, direction, _] = philox::uniforms(nuts_.key, chain_, tick_);
      if (s_.leaves == 0) {
        copy(here_, sample_);
        s_.sample_log_prob = log_prob();
      } else {
        add_leaf(leaf, subtree);
      }
      if (!finished()) return leap(direction < 0.5 ? -1 : 1, of_chain(next));
    }
    std::copy_n(sample_.position, D_, of_chain(next));
  }

 private:
  struct Point {
    Real *position, *gradient;
  };
  // The momenta at the ends of a run of leaves, and their sum over it.
  struct Subtree {
    Real *first, *last, *sum;
  };
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  Real* of_chain(const Array& array, Index rows = 1) const {
    return static_cast<Real*>(array.data) + chain_ * rows * D_;
  }
  Real* row(Index index) const { return momentum_ + index * D_; }
  Subtree level(int height) const {
    const Index at = Nuts::kFixedRows + 3 * height;
    return {row(at), row(at + 1), row(at + 2)};
  }
  double log_prob() const {
    const void* data = nuts_.log_prob.data;
    return nuts_.log_prob.dtype == Dtype::float32 ? static_cast<const float*>(data)[chain_]
                                                  : static_cast<const double*>(data)[chain_];
  }
  bool finished() const {
    return nuts_.target == 0 && s_.transitions >= double(nuts_.draws.shape[1]) * nuts_.thin;
  }
  void copy(Point from, Point to) const {
    std::copy_n(from.position, D_, to.position);
    std::copy_n(from.gradient, D_, to.gradient);
  }
  static double log_add_exp(double x, double y) {
    return std::max(x, y) + std::log1p(std::exp(-std::abs(x - y)));
  }

  // Starts a subtree at the present leaf, and returns the leaf's kinetic energy.
  double plant(Subtree tree) const {
    for (Real* to : {tree.first, tree.last, tree.sum}) std::copy_n(momentum_, D_, to);
    constexpr Index kSums = 2 * kLanes<double>;
    double sums[kSums] = {}, total = 0;
    Index i = 0;
    for (; i + kSums <= D_; i += kSums) {
      for (Index j = 0; j < kSums; ++j) sums[j] += double(momentum_[i + j]) * momentum_[i + j];
    }
    for (; i < D_; ++i) total += double(momentum_[i]) * momentum_[i];
    for (const double sum : sums) total += sum;
    return total / 2;
  }

  template <class T, class Read>
  static void add_turns(T (&dots)[6], Subtree a, Subtree b, const Read& read) {
    const T whole = read(a.sum) + read(b.sum);
    const T left = read(a.sum) + read(b.first), right = read(a.last) + read(b.sum);
    dots[0] += whole * read(a.first), dots[1] += whole * read(b.last);
    dots[2] += left * read(a.first), dots[3] += left * read(b.first);
    dots[4] += right * read(a.last), dots[5] += right * read(b.last);
  }

  // Extends `later` back over `earlier`, and tells whether they make a U-turn.
  bool merge(Subtree earlier, Subtree later) const {
    Vector<Real> wide[6] = {};
    Real dots[6] = {};
    Index i = 0;
    for (; i + kLanes<Real> <= D_; i += kLanes<Real>) {
      add_turns(wide, earlier, later, [i](const Real* x) { return load(x + i); });
    }
    for (; i < D_; ++i) add_turns(dots, earlier, later, [i](const Real* x) { return x[i]; });
    for (i = 0; i < D_; ++i) later.sum[i] += earlier.sum[i];
    std::copy_n(earlier.first, D_, later.first);
    bool turned = false;
    for (int k = 0; k < 6; ++k) turned |= !(dots[k] + sum_lanes<Real>(wide[k]) > 0);
    return turned;
  }

  void add_leaf(double leaf_choice, double subtree_choice) {
    const auto before = static_cast<std::uint64_t>(s_.leaves++);
    const int height = std::countr_one(before);
    const Real half = s_.direction * s_.step_size / 2;
    for (Index i = 0; i < D_; ++i) momentum_[i] += half * here_.gradient[i];
    const double energy = plant(level(height)) - log_prob(), weight = s_.energy - energy;
    if (!std::isfinite(energy)) return finish(true, true);
    if (weight < -1000) return finish(true, false);

    s_.acceptance += std::exp(std::min(weight, 0.0));
    s_.subtree_weight = log_add_exp(s_.subtree_weight, weight);
    if (leaf_choice < std::exp(weight - s_.subtree_weight)) {
      copy(here_, candidate_);
      s_.candidate_log_prob = log_prob(), s_.candidate_energy = energy;
    }
    const bool doubled = std::has_single_bit(before + 1);
    for (int below = 0; below < height; ++below) {
      if (doubled && below == height - 1) {
        if (subtree_choice < std::exp(s_.subtree_weight - s_.weight)) {
          copy(candidate_, sample_);
          s_.sample_log_prob = s_.candidate_log_prob, s_.sample_energy = s_.candidate_energy;
        }
        s_.weight = log_add_exp(s_.weight, s_.subtree_weight);
      }
      if (merge(level(below), level(height))) return finish(false, false);
    }
    if (height == nuts_.max_depth) finish(false, false);
  }

  void finish(bool divergent, bool nonfinite) {
    const Index slots = nuts_.draws.shape[1], slot = Index(s_.transitions++) / nuts_.thin % slots;
    const double steps = s_.leaves - 1, acceptance = s_.acceptance / steps;
    std::copy_n(sample_.position, D_, of_chain(nuts_.draws, slots) + slot * D_);
    auto& record = static_cast<Nuts::Statistics*>(nuts_.statistics.data)[chain_ * slots + slot];
    record.log_prob = s_.sample_log_prob, record.energy = s_.sample_energy;
    record.acceptance += acceptance / nuts_.thin, record.num_steps += steps;
    record.divergent += divergent, record.nonfinite += nonfinite;
    s_.leaves = 0;
    if (nuts_.target == 0) return;
    const double t = s_.transitions;
    s_.error += (nuts_.target - acceptance - s_.error) / (t + 10);
    const double log_step = std::clamp(s_.centre - s_.gain * std::sqrt(t) * s_.error, -40.0, 40.0);
    s_.average += (log_step - s_.average) * std::pow(t, -0.75);
    s_.step_size = std::exp(log_step);
  }

  void start_tree() {
    float noise[philox::kGroup];
    for (Index at = 0; at < D_; at += philox::kGroup) {
      philox::normals(nuts_.key, chain_, tick_, {at / philox::kGroup, 1}, noise);
      std::copy_n(noise, std::min(philox::kGroup, D_ - at), momentum_ + at);
    }
    s_.sample_energy = s_.energy = plant(level(0)) - s_.sample_log_prob;
    s_.leaves = 1, s_.weight = 0, s_.acceptance = 0;
    copy(sample_, other_);
  }

  // The first half of a leapfrog step, from the end of the tree that is to grow.
  void leap(double direction, Real* next) {
    const bool fresh = s_.leaves == 0;
    if (fresh) start_tree();
    bool reversed = false;
    if (const auto leaves = static_cast<std::uint64_t>(s_.leaves); std::has_single_bit(leaves)) {
      reversed = !fresh && direction != s_.direction;
      s_.direction = direction, s_.subtree_weight = -kInfinity;
      if (reversed) {
        const Subtree tree = level(std::countr_zero(leaves));
        std::swap_ranges(tree.first, tree.first + D_, tree.last);
        std::copy_n(tree.last, D_, momentum_);
      }
    }
    const Point from = fresh ? sample_ : reversed ? other_ : here_;
    const Real step = s_.direction * s_.step_size;
    for (Index i = 0; i < D_; ++i) momentum_[i] += step / 2 * from.gradient[i];
    for (Index i = 0; i < D_; ++i) next[i] = from.position[i] + step * momentum_[i];
    if (reversed) copy(here_, other_);
  }

  const Nuts& nuts_;
  const Index chain_, D_;
  Nuts::Scalars& s_;
  Real* const momentum_;
  const Point here_, other_, candidate_, sample_;
  Index tick_ = 0;
};

template <class Real>
void nuts_step(const Nuts& nuts, const Array& out, int threads) {
  const Index chains = out.shape[0];
  // A leaf makes some twenty passes over D entries, and its scalars take as long as 100 entries.
  threads = threads_for(40.0 * chains * (out.shape[1] + 100), threads);
  const Blocks tasks(chains, chains, 1, threads);
  parallel_for(tasks.count(), threads, [&](Index task) {
    for (Index chain = tasks[task].first; chain < tasks[task].end(); ++chain) {
      NutsChain<Real>(nuts, chain).advance(out);
    }
  });
}

}  // namespace pylla::PYLLA_ISA
