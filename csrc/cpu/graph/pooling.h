// Instructions that read a window of the source for each result, by a table, and their adjoints.
// With windows of one they are every change of layout.
#pragma once

#include "cpu/graph/memory.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// The sum of each window, times its scale if it has one.
inline void gather(const Instruction& step, Memory memory) {
  const Vector* x = memory[step.source];
  const int32_t* table = step.table;
  const float* scale = step.scale;
  const int64_t window = step.window;
  if (window == 1 && !scale) {
    return finish_all(step, memory,
                      [=](int64_t j) { return table[j] < 0 ? Vector{} : x[table[j]]; });
  }
  finish_all(step, memory, [=](int64_t j) {
    Vector sum{};
    for (const int32_t *at = table + j * window, *end = at + window; at < end; ++at) {
      if (*at >= 0) sum += x[*at];
    }
    return scale ? sum * scale[j] : sum;
  });
}

// Begins the result as the addend, and calls spread(entry, its window, its gradient, result).
template <class Spread>
ADVMIMO_INLINE void spread_all(const Instruction& step, Memory memory, Spread spread) {
  const Vector *gradient = memory[step.source], *addend = memory[step.addend];
  Vector* result = memory[step.result];
  for (int64_t i = 0, size = step.size; result != addend && i < size; ++i) {
    result[i] = addend ? addend[i] : Vector{};
  }
  const int32_t* table = step.table;
  for (int64_t j = 0, entries = step.entries, window = step.window; j < entries; ++j) {
    spread(j, table + j * window, gradient[j], result);
  }
}

inline void scatter(const Instruction& step, Memory memory) {
  const float* scale = step.scale;
  const int window = step.window;
  spread_all(step, memory, [=](int64_t j, const int32_t* at, Vector gradient, Vector* result) {
    if (scale) gradient *= scale[j];
    for (int k = 0; k < window; ++k) {
      if (at[k] >= 0) result[at[k]] += gradient;
    }
  });
}

// Saves where each number beat those before it. As in torch, the first of equals wins.
inline void take_max(const Instruction& step, Memory memory) {
  const Vector* x = memory[step.source];
  const Ends ends = ends_of(step, memory);
  const int32_t* table = step.table;
  for (int64_t j = 0, entries = step.entries, window = step.window; j < entries; ++j) {
    Vector best = splat<Vector>(-kInfinity);
    for (int64_t k = j * window; k < (j + 1) * window; ++k) {
      if (table[k] < 0) continue;
      const Vector next = x[table[k]];
      ends.masks()[k] = where_above(next, best);
      best = next == next ? at_least(best, next) : next;
    }
    ends.result[j] = best;
  }
}

inline void max_backward(const Instruction& step, Memory memory) {
  const Mask* masks = ends_of(step, memory).masks();
  const int64_t window = step.window;
  spread_all(step, memory, [=](int64_t j, const int32_t* at, Vector gradient, Vector* result) {
    for (int64_t k = window - 1; k >= 0; --k) {
      if (at[k] < 0) continue;
      const Mask won = masks[j * window + k];
      result[at[k]] += choose(won, gradient, Vector{});
      gradient = choose(won, Vector{}, gradient);
    }
  });
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
