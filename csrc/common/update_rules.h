// The box around an input, and the step of the gradient-sign attacks within it.
#pragma once

#include "common/job.h"
#include "common/math.h"

namespace advmimo {

// The largest float whose distance above x, computed in double, is at most eps.
ADVMIMO_INLINE float reach_above(float x, double eps) {
  const float nearest = static_cast<float>(x + eps);
  const uint32_t too_far = static_cast<double>(nearest) - x > eps;
  const uint32_t bits = bit_cast<uint32_t>(nearest);
  return bit_cast<float>(bits >> 31 ? bits + too_far : bits - too_far);
}

struct Interval {
  float low, high;
};

// Where one feature may go: within eps and the bounds, and always including the input itself.
ADVMIMO_INLINE Interval allowed_interval(float x, double eps, float low, float high) {
  return {at_most(at_least(-reach_above(-x, eps), low), x),
          at_least(at_most(reach_above(x, eps), high), x)};
}

ADVMIMO_INLINE Interval allowed_interval(const Search& search, int64_t row, int feature) {
  return allowed_interval(search.x[row * search.width + feature], search.eps.at(row, feature),
                          search.low.at(row, feature), search.high.at(row, feature));
}

template <class T>
ADVMIMO_INLINE T project(T x, T low, T high) {
  return at_most(at_least(x, low), high);
}

// Where a negative entry of the schedule puts one feature.
ADVMIMO_INLINE float restart_point(const Search& search, float entry, int feature, Interval box) {
  const float share = search.restarts[static_cast<int64_t>(-1.0f - entry) * search.width + feature];
  return project(box.low + share * (box.high - box.low), box.low, box.high);
}

// A direction of 0 or NaN leaves the feature where it is.
template <class T>
ADVMIMO_INLINE T sign_step(T x, T direction, T step_size, T low, T high) {
  const T zero{};
  return project(x + (direction > zero   ? step_size
                      : direction < zero ? -step_size
                                         : zero),
                 low, high);
}

// MI-FGSM: decay * momentum + g / |g|_1. A row whose norm is 0 or not finite adds nothing.
template <class T>
ADVMIMO_INLINE T add_momentum(T momentum, T gradient, T l1_norm, T decay) {
  const T zero{};
  const T unit = l1_norm - l1_norm == zero ? gradient / l1_norm : zero;
  return decay * momentum + (l1_norm > zero ? unit : zero);
}

}  // namespace advmimo
