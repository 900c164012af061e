// Instructions that bring each window of a table to a set size, in place of its numbers.
// Going backward, `other` is the forward result.
#pragma once

#include "cpu/graph/memory.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// The offsets of one window.
struct Members {
  const int32_t *first, *last;

  ADVMIMO_INLINE Members(const Instruction& step, int64_t entry)
      : first(step.table + entry * step.window), last(first + step.window) {}
  ADVMIMO_INLINE const int32_t* begin() const { return first; }
  ADVMIMO_INLINE const int32_t* end() const { return last; }

  // In runs, so that rounding does not build up over a long window and the additions overlap.
  template <class Term>
  ADVMIMO_INLINE Vector sum(Term term) const {
    constexpr int kRun = 16;
    Vector total{};
    for (const int32_t* at = first; at < last;) {
      Vector part{};
      for (const int32_t* stop = last - at > kRun ? at + kRun : last; at < stop; ++at) {
        part += term(*at);
      }
      total += part;
    }
    return total;
  }
};

// To mean 0 and variance 1; the parameter is eps. It saves each window's gain.
inline void normalise(const Instruction& step, Memory memory) {
  const Vector* x = memory[step.source];
  Vector *y = memory[step.result], *gains = memory[step.saved];
  const float share = 1.0f / static_cast<float>(step.window);
  for (int64_t entry = 0; entry < step.entries; ++entry) {
    const Members members(step, entry);
    const Vector mean = members.sum([=](int i) { return x[i]; }) * share;
    const Vector squares = members.sum([=](int i) { return (x[i] - mean) * (x[i] - mean); });
    const Vector gain = gains[entry] = 1.0f / square_root(squares * share + step.parameter);
    for (const int i : members) y[i] = (x[i] - mean) * gain;
  }
}

inline void normalise_backward(const Instruction& step, Memory memory) {
  const Vector *g = memory[step.source], *y = memory[step.other], *gains = memory[step.saved];
  Vector* result = memory[step.result];
  const float share = 1.0f / static_cast<float>(step.window);
  for (int64_t entry = 0; entry < step.entries; ++entry) {
    const Members members(step, entry);
    const Vector mean = members.sum([=](int i) { return g[i]; }) * share, gain = gains[entry];
    const Vector along = members.sum([=](int i) { return g[i] * y[i]; }) * share;
    for (const int i : members) result[i] = (g[i] - mean - y[i] * along) * gain;
  }
}

template <bool kLog>
void softmax(const Instruction& step, Memory memory) {
  const Vector* x = memory[step.source];
  Vector* y = memory[step.result];
  for (int64_t entry = 0; entry < step.entries; ++entry) {
    const Members members(step, entry);
    Vector peak = splat<Vector>(-kInfinity);
    for (const int i : members) peak = at_least(peak, x[i]);
    const Vector mass = members.sum([=](int i) {
      const Vector lowered = x[i] - peak, weight = exponential(lowered).value();
      y[i] = kLog ? lowered : weight;
      return weight;
    });
    const Vector change = kLog ? logarithm(mass) : 1.0f / mass;
    for (const int i : members) y[i] = kLog ? y[i] - change : y[i] * change;
  }
}

template <bool kLog>
void softmax_backward(const Instruction& step, Memory memory) {
  const Vector *g = memory[step.source], *y = memory[step.other];
  Vector* result = memory[step.result];
  for (int64_t entry = 0; entry < step.entries; ++entry) {
    const Members members(step, entry);
    const Vector total = members.sum([=](int i) { return kLog ? g[i] : g[i] * y[i]; });
    for (const int i : members) {
      result[i] = kLog ? g[i] - exponential(y[i]).value() * total : y[i] * (g[i] - total);
    }
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
