// What the linear bound's kernels read and write. A network is a list of nodes, each of which is
// curve(sum of matrix * earlier value + constant). Value 0 is the input; node i makes i + 1.
#pragma once

#include <cstdint>

#include "cpu/bound/curve.h"

namespace advmimo::cpu {

// No float32 sum of the backward pass is longer, which keeps its rounding small and it in cache.
constexpr int kTermsInSum = 64;
// Points that one forward pass takes.
constexpr int kTrials = 4;

// The matrix by which a node reads one value. Sizes and shares are rounded up.
struct Link {
  int value;
  // Dense: [inputs][the node's stride]. Sparse: an entry for each of `columns`.
  const float *weights, *sizes;
  const float* shares;        // of RoundingModel; null if the node's `share` stands for them
  const int64_t* row_starts;  // [outputs + 1]; null if dense
  const int32_t* columns;
  const float* bulk_weights;  // [the value's stride]
};

// Its arrays are [stride], with zeros past the width.
struct BoundNode {
  int width, stride;  // the stride is a whole number of tiles
  int64_t offset;     // of its neurons among those of all nodes
  const Link* links;
  int link_count;
  Curve curve;
  const float* constant;
  // The model's own rounding: see RoundingModel in graph/rounding.py.
  const float *share, *rounding_constant, *underflow;
  double bulk_constant;
  // The bound's own: the relative error of a backward sum, and the most terms in any sum.
  float backward_error, terms;
};

struct BoundNetwork {
  const BoundNode* nodes;
  int node_count, inputs, input_stride;
  int64_t neurons;      // the sum of the strides
  float forward_error;  // relative, of any node's forward sum
};

// A box, or the part of it in an ellipsoid. Each array is [inputs].
struct InputRegion {
  const double *centre, *radius;
  const double *ball_centre, *ball_radius;  // null without a ball
  const int* symbols;                       // the features that the forward pass follows
  int symbol_count;
};

// What is known of a value over the region. Each array is [stride].
struct ValueState {
  // It is within `radius` of `middle`; and within `spread` of forms[0] + sum of forms[k + 1] *
  // e[k], where the symbol e[k] goes from -1 to 1 across the box. The forms follow `middle` in
  // memory. Both distances also cover the rounding of a product with these numbers.
  float *middle, *radius, *forms, *spread;
  float *size, *error;  // as a Magnitude has them
  float total;          // at least the sum of all those, for the allowance of underflow
  // Its lines in the node's products: see `draw_lines`.
  float *below, *above, *lower, *upper;
  float* gap;     // how far the curve bends from its chord; 0 where it is straight
  float* trials;  // [kTrials][stride]
  int* live;      // the neurons that are not surely 0
  int live_count;
  // The backward pass's coefficients, [stride][tile], of which only the touched hold anything.
  float* coefficients;
  int* touched;
  int touched_count;
  uint8_t* marks;
};

// A thread's working memory.
struct BoundState {
  ValueState* values;
  float *low, *high, *rounding;  // [neurons], before the activation
  float *slack, *sweep;          // [widest]
  float* sums;                   // [5][widest]
  float* scaled;                 // [widest][tile]
  int* loose;                    // [widest]
  float* blame;                  // [symbols][tile]
  double underflow;              // what subnormal numbers can cost a backward pass
  bool (*cancelled)(void* context);
  void* context;
};

// Which neurons get a backward pass of their own, beside the forward pass's interval.
struct Refinement {
  bool wanted;  // those at which the curve bends
  bool last;    // all of the last node's
  // Not those whose spread is within this share of their forms' reach, since little can be gained.
  float close_enough;
  const float *known_low, *known_high;  // [neurons], from a region that holds this one; or null
};

// Affine functions of the input, each above a linear function of the last value.
struct PlaneJob {
  const double* weights;  // [count][outputs]
  int count;
  double *slopes, *constants;  // [count][inputs] and [count]; infinite if there is no bound
  double* limits;              // [count]: their most over the region
  double* blame;               // [count][symbols]: the slack that each symbol causes; or null
};

struct BoundKernels {
  // False if float32 may overflow, or if it was cancelled.
  bool (*bound_nodes)(const BoundNetwork&, const InputRegion&, const Refinement&, BoundState&);
  // These two follow `bound_nodes`. The trials are value 0's, and must lie in the region.
  void (*find_planes)(const BoundNetwork&, const InputRegion&, const PlaneJob&, BoundState&);
  void (*run_trials)(const BoundNetwork&, BoundState&);
};

}  // namespace advmimo::cpu
