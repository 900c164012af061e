// The built-in objectives. Each is a sum over a group's networks, so a kernel can finish one
// network, forward and backward, before it starts the next.
#pragma once

#include "common/class_objectives.h"
#include "common/job.h"
#include "common/math.h"

namespace advmimo {

constexpr float kChoiceSharpness = 10.0f;

// Returns one network's part of the objective, and replaces its `width` outputs by the gradient.
// `data[j]` is output j's weight, target or cost, or the network's label; `networks` is the size of
// the group.
template <class T, class Data, class Team>
ADVMIMO_INLINE T score(Objective kind, Column<T> outputs, const Data& data, int width, int networks,
                       const Team& team) {
  if (kind == Objective::kCrossEntropy) return cross_entropy(outputs, T(data[0]), width, team);
  if (kind == Objective::kMargin || kind == Objective::kTargetedMargin) {
    return margin(outputs, T(data[0]), width, kind == Objective::kMargin ? 1.0f : -1.0f, team);
  }
  const T zero{};
  T total{};
  if (kind == Objective::kSum) {
    for (int j = team.first; j < width; j += team.size) {
      const T weight = data[j];
      total += weight != zero ? weight * outputs[j] : zero;
      outputs[j] = weight;
    }
    return team.sum(total);
  }
  if (kind == Objective::kSquaredError) {
    const float share = 1.0f / (static_cast<float>(width) * static_cast<float>(networks));
    for (int j = team.first; j < width; j += team.size) {
      const T error = outputs[j] - data[j];
      total = multiply_add(error, error, total);
      outputs[j] = error * (2.0f * share);
    }
    return team.sum(total) * share;
  }
  T peak = splat<T>(-kInfinity), mass{};
  for (int j = team.first; j < width; j += team.size) peak = at_least(peak, outputs[j]);
  peak = team.max(peak);
  for (int j = team.first; j < width; j += team.size) {
    const T weight = exponential((outputs[j] - peak) * kChoiceSharpness).value();
    mass += weight;
    total = multiply_add(weight, T(data[j]), total);
    outputs[j] = weight;
  }
  mass = team.sum(mass);
  const T expected = team.sum(total) / mass, gain = kChoiceSharpness / mass;
  for (int j = team.first; j < width; j += team.size) {
    outputs[j] = outputs[j] * gain * (data[j] - expected);
  }
  return expected;
}

// Written so that NaN counts as broken.
template <class Number>
ADVMIMO_INLINE bool is_broken(Number value, Number threshold) {
  return !(value <= threshold);
}

// Nothing is better than NaN, which counts as broken.
ADVMIMO_INLINE bool is_better(float value, float best) {
  return best == best && is_broken(value, best);
}

}  // namespace advmimo
