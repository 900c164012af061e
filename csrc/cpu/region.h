// What the regions of box.h and ball.h share. A region holds where each row of a tile stands.
//
//   load(row, lane)             takes a row's limits
//   go_to_start(index, lane)    to the start of result `index`, which is group * rows + row
//   go_to_shares(share, lane)   to share(feature) of the way from the box's low to its high
//   step<kUsed>(direction, scales)
//   settle<kUsed>()             after any of those moves, brings `scratch.x` up to date
//   is_free(feature, lane)      whether there is room to move
//   move(from, to)              a row to another lane
//   write(index, lane)          makes where the row stands result `index`
#pragma once

#include "common/update_rules.h"
#include "cpu/kernels.h"
#include "cpu/vector.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// Of an array [features][tile rows].
template <class Number>
ADVMIMO_INLINE Number& cell(Number* array, int feature, int lane) {
  return array[int64_t{feature} * kTileRows + lane];
}

template <class... Number>
ADVMIMO_INLINE void copy_lane(int from, int to, int width, Number*... arrays) {
  const auto copy = [=](auto* array) {
    for (int i = 0; i < width; ++i) cell(array, i, to) = cell(array, i, from);
  };
  (copy(arrays), ...);
}

// Of result `index`, in `starts` [groups, rows, width] or else in `x` [rows, width].
template <class Number>
ADVMIMO_INLINE const Number* start_of(const Search& search, const Number* x, const Number* starts,
                                      int64_t index) {
  return starts ? starts + index * search.width : x + index % search.rows * search.width;
}

// Features that a region loads side by side, so that the compiler can take a vector at once.
constexpr int kLoadChunk = 64;

template <class Number>
ADVMIMO_INLINE void gather_chunk(const Operand<Number>& operand, int64_t row, int first, int count,
                                 Number (&out)[kLoadChunk]) {
  if (operand.feature_stride) {
    for (int i = 0; i < count; ++i) out[i] = operand.at(row, first + i);
  } else {
    const Number value = operand.at(row, 0);
    for (Number& each : out) each = value;
  }
}

// The limits of `count` features of a row, from `first` on.
struct Limits {
  ADVMIMO_INLINE Limits(const Search& search, int64_t row, int first)
      : count(at_most(search.width - first, int{kLoadChunk})) {
    const float* x = search.x + row * search.width + first;
    gather_chunk(search.eps, row, first, count, eps);
    gather_chunk(search.low, row, first, count, low);
    gather_chunk(search.high, row, first, count, high);
    gather_chunk(search.step_size, row, first, count, step_size);
    for (int i = 0; i < count; ++i) {
      const Interval allowed = allowed_interval(x[i], eps[i], low[i], high[i]);
      low[i] = allowed.low;
      high[i] = allowed.high;
    }
  }

  const int count;
  double eps[kLoadChunk];
  float low[kLoadChunk], high[kLoadChunk], step_size[kLoadChunk];
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
