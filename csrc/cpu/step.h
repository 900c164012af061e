// One fused step for models that autograd differentiates. Here features lie along the lanes.
#pragma once

#include "common/objectives.h"
#include "common/update_rules.h"
#include "cpu/vector.h"

namespace advmimo::cpu::ADVMIMO_ISA {

template <class T, class Number>
ADVMIMO_INLINE T load(const Number* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof(T));
  return value;
}

template <class T, class Number>
ADVMIMO_INLINE void store(Number* destination, T value) {
  __builtin_memcpy(destination, &value, sizeof(T));
}

// Steps as many features from `feature` on as a T holds.
template <class T, class Number>
ADVMIMO_INLINE void step_features(const StepJob<Number>& job, int64_t row, int64_t feature,
                                  Number l1_norm) {
  const int64_t at = row * job.width + feature;
  T direction = load<T>(job.gradient + at);
  if (job.momentum) {
    direction =
        add_momentum(load<T>(job.momentum + at), direction, splat<T>(l1_norm), splat<T>(job.decay));
    store(job.momentum + at, direction);
  }
  const Operand<Number>& sizes = job.step_size;
  const T size = sizes.feature_stride ? load<T>(sizes.data + row * sizes.row_stride + feature)
                                      : splat<T>(sizes.at(row, 0));
  store(job.x + at, sign_step(load<T>(job.x + at), direction, size, load<T>(job.low + at),
                              load<T>(job.high + at)));
}

template <class Number>
int64_t step_rows(const StepJob<Number>& shared_job, int64_t first, int64_t last) {
  using Numbers = typename VectorOf<Number>::Type;
  constexpr int kNumbers = sizeof(Numbers) / sizeof(Number);
  const StepJob<Number> job = shared_job;  // a copy, which the stores cannot alias
  const int64_t whole = job.width / kNumbers * kNumbers;
  int64_t broken_rows = 0;
  for (int64_t row = first; row < last; ++row) {
    const bool broken = is_broken(job.value[row], job.threshold);
    broken_rows += broken;
    if (!job.gradient || (broken && job.early_stop)) continue;
    Number norm = 0;
    if (job.momentum) {
      const Number* gradient = job.gradient + row * job.width;
      Numbers sums{};
      for (int64_t i = 0; i < whole; i += kNumbers) sums += magnitude(load<Numbers>(gradient + i));
      for (int lane = 0; lane < kNumbers; ++lane) norm += sums[lane];
      for (int64_t i = whole; i < job.width; ++i) norm += magnitude(gradient[i]);
    }
    for (int64_t i = 0; i < whole; i += kNumbers) step_features<Numbers>(job, row, i, norm);
    for (int64_t i = whole; i < job.width; ++i) step_features<Number>(job, row, i, norm);
  }
  return broken_rows;
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
