// Between rows as users hold them and rows along the lanes.
#pragma once

#include <utility>

#include "cpu/vector.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// Interleaves the lower halves of two vectors, or with kFrom = kLanes / 2 the upper.
template <int kFrom, int... kLane>
ADVMIMO_INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Lanes<Vector>::Bits{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Of a square, by as many perfect shuffles as a lane's number has bits.
ADVMIMO_INLINE void transpose(Vector (&square)[kLanes]) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};
  ADVMIMO_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vector next[kLanes];
    ADVMIMO_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kLanes / 2], kEachLane);
      next[2 * i + 1] = interleave<kLanes / 2>(square[i], square[i + kLanes / 2], kEachLane);
    }
    __builtin_memcpy(square, next, sizeof(next));
  }
}

// `rows` is [count, width], with at most kLanes of them. The other lanes repeat the last.
inline void rows_to_lanes(const float* rows, int count, int64_t width, Vector* lanes) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    Vector square[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      __builtin_memcpy(square + r, rows + at_most(r, count - 1) * width + i, sizeof(Vector));
    }
    transpose(square);
    __builtin_memcpy(lanes + i, square, sizeof(square));
  }
  for (; i < width; ++i) {
    for (int r = 0; r < kLanes; ++r) lanes[i][r] = rows[at_most(r, count - 1) * width + i];
  }
}

inline void lanes_to_rows(const Vector* lanes, int count, int64_t width, float* rows) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    Vector square[kLanes];
    __builtin_memcpy(square, lanes + i, sizeof(square));
    transpose(square);
    for (int r = 0; r < count; ++r)
      __builtin_memcpy(rows + r * width + i, square + r, sizeof(Vector));
  }
  for (; i < width; ++i) {
    for (int r = 0; r < count; ++r) rows[r * width + i] = lanes[i][r];
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
