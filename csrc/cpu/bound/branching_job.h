// What Python asks of the search over cases; backends/branching_kernel.py has checked the shapes.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/bound/curve.h"

namespace advmimo::cpu {

// [outputs, inputs]: by compressed rows, or dense if `starts` is null.
struct BranchingMatrix {
  int input;
  const double* weights;
  const int64_t *starts, *columns;
  int64_t row_stride;  // from one row of the job to the next; 0 if they share the matrix
};

// The first node is the features and has no matrix. The last is the goal's functions.
struct BranchingNode {
  int width;
  Curve curve;
  std::vector<BranchingMatrix> matrices;
  const double* constant;  // [width]
  // [rows, width] each: the interval before the activation, the allowance, and the interval after.
  const double *low, *high, *rounding, *least, *most;
};

struct BranchingJob {
  std::vector<BranchingNode> nodes;
  int64_t rows;
  // [rows, features] each. A feature is centre + scale * v, and the first node's interval is v's.
  const double *centre, *scale;
  bool has_ball;  // the L2 norm of v is at most 1
  bool needs_all;
  const double* thresholds;  // [rows]
  int64_t most_open;         // a row is given up at this many open cases
  double seconds;
  // The results, which stay as they are for a row that is not reached.
  double* limits;  // [rows]
  double* scores;  // [rows], at the worst points
  double* points;  // [rows, features], as v
  int64_t* cases;  // [rows]: how many were bounded
};

}  // namespace advmimo::cpu
