// What a kernel is asked to do: pointers and shapes. Every array is row-major and contiguous.
#pragma once

#include <cstdint>

#include "common/math.h"

namespace advmimo {

constexpr float kInfinity = __builtin_huge_valf();

// The place of a definition in activations.h, where the identity comes first.
enum class Activation : int32_t { kNone };
// The numbers are those of backends/lowering.py.
enum class Objective : int32_t {
  kSum,
  kSquaredError,
  kChoiceCost,
  // From here on they take labels.
  kCrossEntropy,
  kMargin,
  kTargetedMargin
};
// The numbers are those of backends/native.py.
enum class Norm : int32_t { kLinf, kL2 };

// A value for each row and feature. A stride of 0 repeats it; with no data it is `constant`.
template <class Number>
struct Operand {
  const Number* data;
  int64_t row_stride;
  int32_t feature_stride;
  Number constant;

  ADVMIMO_INLINE Number at(int64_t row, int64_t feature) const {
    return data ? data[row * row_stride + feature * feature_stride] : constant;
  }
};

struct Layer {
  const float* weight;  // [outputs, inputs]
  const float* bias;    // [outputs], or null
  int32_t inputs, outputs;
  Activation activation;
  float parameter;
};

struct Network {
  const float* input_shift;  // [inputs], added before the first layer, or null
  int32_t first_layer, layers;
};

// Networks that meet one perturbation, and what it is to maximise.
struct Group {
  int32_t first_network, networks;
  int32_t outputs;  // of each network
  Objective objective;
  Operand<float> data;  // [rows, networks * outputs]
  float threshold;
};

struct Search {
  const float* x;      // [rows, width]
  const float* start;  // [groups, rows, width], or null to start at x
  int64_t rows;
  int32_t width;
  int32_t steps;
  Operand<double> eps;
  Operand<float> low, high, step_size;
  float decay;
  bool momentum, early_stop;
  bool coarse_restarts;  // from the first restart on, gradients may have 16 bits
  // With a schedule the best point is returned, not the last. An entry multiplies that step's
  // size; -1 - r moves the row to restart r instead.
  const float* schedule;  // [steps], or null
  const float* restarts;  // [restarts, width], as shares of the way from low to high
  // What a kernel may leave out, where there is no schedule and no early stop.
  bool points_only;  // of the outcome only x_adv is read, so the last point needs no score
  bool coarse;       // with points_only: the products of all steps may have 16 bits
};

struct Outcome {
  float* x_adv;      // [groups, rows, width]
  float* value;      // [groups, rows]
  uint8_t* success;  // [groups, rows]
  int64_t* broken;   // [groups], zero on entry
  uint8_t* stuck;    // [groups, rows]: unbroken, with no direction at its start or the spare one
};

// Under L2, rows that came in float64: the ball is around these, and the networks see its points
// rounded. They stand in for their namesakes in Search and Outcome. With no `x` there are none.
struct Float64Rows {
  const double *x, *start;
  double* x_adv;
  Operand<double> low, high;
};

// The whole attack on dense networks.
struct LoopJob {
  const Layer* layers;
  const Network* networks;
  const Group* groups;
  int32_t layer_count, group_count;
  Search search;
  Outcome outcome;
  Norm norm;
  Float64Rows float64_rows;
};

// The numbers are those of backends/extensions.py.
enum class Status : int32_t { kDone, kNotFinite, kDoesNotFit, kInterrupted };

// One step, from a gradient that autograd computed. With no gradient it only counts.
template <class Number>
struct StepJob {
  Number* x;                 // [rows, width], updated in place
  const Number* gradient;    // [rows, width], or null
  Number* momentum;          // [rows, width], updated in place, or null
  const Number *low, *high;  // [rows, width]
  const Number* value;       // [rows], the objective at x
  int64_t* broken;           // [1], zero on entry
  int64_t rows, width;
  Operand<Number> step_size;
  Number decay, threshold;
  bool early_stop;  // broken rows stay where they are
};

}  // namespace advmimo
