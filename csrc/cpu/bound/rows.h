// The linear bound of many rows, on this machine's cores.
#pragma once

#include <functional>
#include <vector>

#include "cpu/bound/packed_network.h"

namespace advmimo::cpu {

// With more features than this, following them forward costs more than it saves.
constexpr int kMostSymbols = 64;

// [rows][inputs] each; the ball's are null if there is none.
struct RowRegions {
  const double *centre, *radius, *ball_centre, *ball_radius;
  int64_t rows;

  // The features that move in a row by more than float32's rounding of a fixed one.
  std::vector<int> moving(int64_t row, int inputs) const;
  InputRegion of_row(int64_t row, int inputs, const std::vector<int>& symbols) const;
};

// A Goal of certify/goals.py.
struct GoalRows {
  const double* weights;  // [rows or 1][functions][outputs]
  int64_t row_stride;
  int functions;
  bool needs_all;
  double relative_error;  // of the objective's own sum

  // What the last activation's rounding and the objective's can add to a function.
  double allowance(const double* function, const ValueState& output, int outputs) const;
};

struct RowsJob {
  RowRegions regions;
  GoalRows goal;  // it may have no functions
  // [rows][the nodes' neurons, side by side], or null. NaN where float32 may overflow.
  float *low, *high, *rounding;
  bool reads_intervals;                 // from an earlier call, in place of writing them
  double *slopes, *constants, *limits;  // as a PlaneJob's, for each row
};

// False if it was interrupted. `interrupted` is called on the calling thread only.
bool bound_rows(const PackedNetwork& packed, const RowsJob& job, int threads,
                const std::function<bool()>& interrupted);

}  // namespace advmimo::cpu
