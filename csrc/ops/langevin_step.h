// One pass over the weights, with noise that is drawn a few groups at a time and stays in cache.
#pragma once

#include "algebra/range.h"
#include "ops/philox.h"
#include "runtime.h"

namespace pylla::PYLLA_ISA {

// Updates these entries of the flattened arrays. `scale` and `noise` start with the first of them.
template <class Real, class Scale>
inline void langevin_entries(const Langevin& step, Range entries, const Scale& scale,
                             const float* noise, const Array& position, const Array& memory) {
  const auto at = [&](const Array& array) {
    return static_cast<Real*>(array.data) + entries.first;
  };
  const Real *x = at(step.position), *g = at(step.gradient);
  const Real h = step.step_size, decay = step.decay, precision = step.precision;
  const auto force = [&](Index i) { return scale(i) * (g[i] - precision * x[i]); };
  const Real spread =
      std::sqrt(step.temperature *
                (step.scheme == Scheme::sghmc ? 1 - step.decay * step.decay : 2 * step.step_size));
  Real* moved = at(position);
  if (step.scheme == Scheme::sgld) {
#pragma GCC ivdep
    for (Index i = 0; i < entries.count; ++i) {
      moved[i] = x[i] + scale(i) * (h * force(i) + spread * noise[i]);
    }
    return;
  }
  const Real* before = at(step.memory);
  Real* after = at(memory);
  if (step.scheme == Scheme::sghmc) {
#pragma GCC ivdep
    for (Index i = 0; i < entries.count; ++i) {
      const Real kicked = before[i] + h * force(i), p = decay * kicked + spread * noise[i];
      moved[i] = x[i] + h / 2 * scale(i) * (kicked + p);
      after[i] = p;
    }
  } else {
    const Real rate = 1 - step.decay;
#pragma GCC ivdep
    for (Index i = 0; i < entries.count; ++i) {
      const Real f = force(i), squares = decay * before[i] + rate * f * f;
      const Real gain = 1 / (std::sqrt(squares) + Real(1e-5));
      moved[i] = x[i] + scale(i) * (h * gain * f + spread * std::sqrt(gain) * noise[i]);
      after[i] = squares;
    }
  }
}

template <class Real>
void langevin_step(const Langevin& step, const Array& position, const Array& memory, int threads) {
  constexpr Index kChunk = philox::kMaxGroups * philox::kGroup;
  const Index D = position.shape[1], count = position.shape[0] * D;
  const auto* scale = static_cast<const Real*>(step.scale);
  // Drawing a normal takes as long as about 30 multiply-adds.
  threads = threads_for(30.0 * count, threads);
  const Blocks tasks(count, count, kChunk, threads);
  parallel_for(tasks.count(), threads, [&](Index task) {
    alignas(64) float noise[kChunk];
    for (Index first = tasks[task].first; first < tasks[task].end(); first += kChunk) {
      const Index end = std::min(first + kChunk, count);
      const Range groups{first / philox::kGroup, ceil_div(end - first, philox::kGroup)};
      philox::normals(step.key, 0, 0, groups, noise);
      if (!scale) {
        const auto one = [](Index) { return Real(1); };
        langevin_entries<Real>(step, {first, end - first}, one, noise, position, memory);
        continue;
      }
      for (Index at = first, column = first % D; at < end; at += D - column, column = 0) {
        const auto of_row = [&](Index i) { return scale[column + i]; };
        langevin_entries<Real>(step, {at, std::min(end - at, D - column)}, of_row,
                               noise + (at - first), position, memory);
      }
    }
  });
}

}  // namespace pylla::PYLLA_ISA
