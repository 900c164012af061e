// Where a program's values lie, and the ending that several kinds of instruction share.
#pragma once

#include "common/update_rules.h"
#include "cpu/graph/program.h"
#include "cpu/masks.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// The arena and the tape of one vector of rows.
struct Memory {
  Vector *arena, *tape;

  ADVMIMO_INLINE Vector* operator[](Place place) const {
    return place.offset < 0 ? nullptr : (place.on_tape ? tape : arena) + place.offset;
  }
};

// Infinity times a leak of 0 is 0, as a ReLU has it. NaN stays.
ADVMIMO_INLINE Vector leaked(Vector x, Vector leak) {
  return project(x, splat<Vector>(-__FLT_MAX__), splat<Vector>(__FLT_MAX__)) * leak;
}

// result = ending(sum + addend). A rectifier saves one bit for each number, and not its slope.
struct Ends {
  Vector* result;
  const Vector* addend;
  Vector* saved;

  ADVMIMO_INLINE Mask* masks() const { return reinterpret_cast<Mask*>(saved); }

  template <Ending kEnding>
  ADVMIMO_INLINE void finish(int64_t j, Vector sum, Vector leak) const {
    if constexpr (kEnding == Ending::kRectify) {
      masks()[j] = where_above(sum, Vector{});
      sum = sum > Vector{} ? sum : leaked(sum, leak);
    } else if constexpr (kEnding == Ending::kRectifyBackward) {
      sum = choose(masks()[j], sum, leaked(sum, leak));
    } else if constexpr (kEnding == Ending::kTimes) {
      sum *= saved[j];
    }
    result[j] = sum;
  }
};

ADVMIMO_INLINE Ends ends_of(const Instruction& step, Memory memory) {
  return {memory[step.result], memory[step.addend], memory[step.saved]};
}

template <Ending kEnding>
struct KnownEnding {
  static constexpr Ending value = kEnding;
};

#define ADVMIMO_INLINE_LAMBDA __attribute__((always_inline))

// Calls body(KnownEnding<ending>{}), so that a loop in the body does not branch on it.
template <class Body>
ADVMIMO_INLINE void with_ending(Ending ending, const Body& body) {
  switch (ending) {
    case Ending::kPlain:
      return body(KnownEnding<Ending::kPlain>{});
    case Ending::kRectify:
      return body(KnownEnding<Ending::kRectify>{});
    case Ending::kRectifyBackward:
      return body(KnownEnding<Ending::kRectifyBackward>{});
    case Ending::kTimes:
      return body(KnownEnding<Ending::kTimes>{});
  }
}

// result[j] = ending(term(j) + addend[j]) for each j of the result.
template <class Term>
ADVMIMO_INLINE void finish_all(const Instruction& step, Memory memory, Term term) {
  const Ends ends = ends_of(step, memory);
  const Vector leak = splat<Vector>(step.parameter);
  const int64_t size = step.size;
  with_ending(step.ending, [&](auto ending) ADVMIMO_INLINE_LAMBDA {
    for (int64_t j = 0; j < size; ++j) {
      ends.finish<ending.value>(j, ends.addend ? term(j) + ends.addend[j] : term(j), leak);
    }
  });
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
