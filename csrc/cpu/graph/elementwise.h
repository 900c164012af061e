// Instructions in which each number of the result follows from the source's at the same offset.
#pragma once

#include "common/activations.h"
#include "cpu/graph/memory.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// (x - centre) * scale + shift. Folded into the shift, a large centre would cancel badly.
inline void map(const Instruction& step, Memory memory) {
  const Vector* x = memory[step.source];
  const float *centre = step.centre, *scale = step.scale, *shift = step.shift;
  if (!scale) return finish_all(step, memory, [=](int64_t j) { return x[j]; });
  finish_all(step, memory, [=](int64_t j) {
    return multiply_add(centre ? x[j] - centre[j] : x[j], splat<Vector>(scale[j]),
                        splat<Vector>(shift ? shift[j] : 0.0f));
  });
}

template <class Function>
ADVMIMO_INLINE void keep_values_and_slopes(const Instruction& step, Memory memory,
                                           Function function) {
  const Vector* x = memory[step.source];
  Vector *values = memory[step.result], *slopes = memory[step.saved];
  for (int64_t j = 0, size = step.size; j < size; ++j) {
    const Activated<Vector> result = function(x[j], j);
    values[j] = result.value;
    slopes[j] = result.slope;
  }
}

// With a scale, that is the parameter of each number.
inline void activate(const Instruction& step, Memory memory) {
  with_known(step.activation, [&](auto known) {
    keep_values_and_slopes(step, memory,
                           [each = step.scale, all = step.parameter](Vector x, int64_t j) {
                             return decltype(known)::apply(x, splat<Vector>(each ? each[j] : all));
                           });
  });
}

template <bool kPassesAtLimits>
void clamp(const Instruction& step, Memory memory) {
  const Vector low = splat<Vector>(step.parameter), high = splat<Vector>(step.second_parameter);
  keep_values_and_slopes(step, memory, [=](Vector x, int64_t) {
    const auto inside = kPassesAtLimits ? (x >= low) & (x <= high) : (x > low) & (x < high);
    return Activated<Vector>{at_most(at_least(x, low), high),
                             inside ? splat<Vector>(1.0f) : Vector{}};
  });
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
