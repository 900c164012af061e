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

// The distance between neighbouring floats at the box's coarser end.
ADVMIMO_INLINE float spacing_in(Interval box) {
  const float largest = at_least(-box.low, box.high);
  return bit_cast<float>(bit_cast<uint32_t>(largest) & 0x7f800000u) * 0x1p-23f;
}

ADVMIMO_INLINE bool is_short_step(float size, Interval box) {
  return size < 4096.0f * spacing_in(box);
}

// A step of few floats is rounded up to a whole number of them, or rounding would eat into it.
ADVMIMO_INLINE float usable_step(float size, Interval box) {
  return is_short_step(size, box) ? ceilf(size / spacing_in(box)) * spacing_in(box) : size;
}

ADVMIMO_INLINE float point_at(float share, Interval box) {
  return project(box.low + share * (box.high - box.low), box.low, box.high);
}

// Where a negative entry of the schedule puts a row.
ADVMIMO_INLINE const float* restart_shares(const Search& search, float entry) {
  return search.restarts + static_cast<int64_t>(-1.0f - entry) * search.width;
}

ADVMIMO_INLINE float restart_point(const Search& search, float entry, int feature, Interval box) {
  return point_at(restart_shares(search, entry)[feature], box);
}

// Whether the move after `taken` others is a step along the gradient, and not a restart.
ADVMIMO_INLINE bool needs_gradient(const Search& search, int64_t taken) {
  return taken < search.steps && !(search.schedule && search.schedule[taken] < 0);
}

// An unbroken row with no such feature at its start begins at the spare start instead. If it has
// none there either, it goes back and is stuck.
ADVMIMO_INLINE bool has_direction(float gradient, bool is_free) {
  return magnitude(gradient) > 0.0f && is_free;
}

// A hash of the feature's number, so the same for every row. Its twin is in backends/search.py.
ADVMIMO_INLINE float spare_share(int feature) {
  uint32_t bits = static_cast<uint32_t>(feature) + 1;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 16) * 0x45d9f3bu;
  return static_cast<float>(bits >> 8) * 0x1p-24f;
}

ADVMIMO_INLINE float spare_start(int feature, Interval box) {
  return point_at(spare_share(feature), box);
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
