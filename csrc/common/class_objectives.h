// The objectives of a classifier, on its logits. A team shares out a row's classes.
//
// Each returns its value, and replaces the `classes` logits by the gradient.
#pragma once

#include "common/job.h"
#include "common/math.h"

namespace advmimo {

// The least weight of a cross-entropy's gradient. Its twin is in objectives.py.
constexpr float kLeastDoubt = 1e-12f;

template <class T>
struct Contest {
  T own;          // the label's logit
  T best, rival;  // the largest of the others or NaN, and the first class that has it
};

template <class T, class Team>
ADVMIMO_INLINE Contest<T> contest(Column<T> logits, T label, int classes, const Team& team) {
  const T lowest = splat<T>(-kInfinity);
  Contest<T> found{T{}, lowest, splat<T>(-1.0f)};
  for (int j = team.first; j < classes; j += team.size) {
    const T number = splat<T>(static_cast<float>(j));
    const T other = number == label ? lowest : logits[j];
    found.own = number == label ? logits[j] : found.own;
    found.rival = other > found.best ? number : found.rival;
    found.best = other == other ? at_least(found.best, other) : other;
  }
  const T best = team.max(found.best);
  return {team.sum(found.own), best, -team.max(found.best < best ? lowest : -found.rival)};
}

// The best other logit less the label's, times `sign`.
template <class T, class Team>
ADVMIMO_INLINE T margin(Column<T> logits, T label, int classes, float sign, const Team& team) {
  const Contest<T> found = contest(logits, label, classes, team);
  for (int j = team.first; j < classes; j += team.size) {
    const T number = splat<T>(static_cast<float>(j));
    logits[j] = number == label ? splat<T>(-sign) : number == found.rival ? splat<T>(sign) : T{};
  }
  return (found.best - found.own) * sign;
}

// log(1 + x) for x >= 0, accurate for a small x too.
template <class T>
ADVMIMO_INLINE T logarithm_of_one_plus(T x) {
  return x < splat<T>(1.0f) ? logarithm_near_one(x) : logarithm(x + 1.0f);
}

// The gradient is (1 - p) times the softmax of the others alone, and -(1 - p) at the label. That
// softmax cannot underflow, and 1 - p has a floor, so a confident row keeps its direction.
template <class T, class Team>
ADVMIMO_INLINE T cross_entropy(Column<T> logits, T label, int classes, const Team& team) {
  const T zero{};
  const Contest<T> found = contest(logits, label, classes, team);
  const T peak = at_least(found.best, splat<T>(-__FLT_MAX__));
  T mass{};
  for (int j = team.first; j < classes; j += team.size) {
    const T weight = exponential(logits[j] - peak).value();
    logits[j] = splat<T>(static_cast<float>(j)) == label ? zero : weight;
    mass += logits[j];
  }
  mass = team.sum(mass);
  // The weights of the others and of the label, where the largest logit of all weighs 1.
  const T gap = peak - found.own, lesser = exponential(-magnitude(gap)).value();
  const T others = gap > zero ? mass : mass * lesser, own = gap > zero ? lesser : splat<T>(1.0f);
  const T doubt = at_least(others / (others + own), splat<T>(kLeastDoubt)), gain = doubt / mass;
  for (int j = team.first; j < classes; j += team.size) {
    logits[j] = splat<T>(static_cast<float>(j)) == label ? -doubt : logits[j] * gain;
  }
  return at_least(gap, zero) + logarithm_of_one_plus(gap > zero ? others - 1.0f + own : others);
}

}  // namespace advmimo
