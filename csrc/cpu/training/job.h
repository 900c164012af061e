// A training step of chains of layers, as the portable code hands it to the kernels.
//
// Features lie along the lanes, two vectors to a panel, and a layer's values are
// [panels][rows][panel]. All three products then read their operands as they lie.
#pragma once

#include <cstdint>

#include "common/job.h"

namespace advmimo::cpu::training {

// What a layer does before its activation and dropout. As `Kind` in backends/training_layers.py.
enum class Kind : int32_t { kInput, kDense, kAffine, kBatchNorm, kCopy, kOutput, kDivide };

struct Layer {
  Kind kind;
  int32_t width;
  // Dense: [width, inputs] and [width]. Affine and batch norm: the scale and the shift.
  // Divide: the divisor.
  const float *weight, *bias;
  bool trains_weight, trains_bias;
  float *mean, *variance;  // an affine layer's centre, or a batch norm's running statistics
  int32_t stride;          // of an affine layer's arrays: 0 if one number serves every feature
  float momentum, epsilon;
  Activation activation;
  float parameter;
  double dropout;  // the share that is dropped, below 1

  // The rest is laid out by `Step`.
  float* outside;  // the input's or output's own rows, or going backward the output's gradient
  int64_t outside_stride;
  int64_t panel_stride;  // rows from one panel to the next
  float* values;
  float* deltas;  // the slopes, until backward makes them the gradient before the activation
  bool has_slopes;
  float* forward_weights;           // [panels][inputs][panel]
  float* backward_weights;          // [input panels][width][panel], or null
  float *batch_mean, *batch_scale;  // a batch norm's: [panels][panel]
  uint64_t key;                     // of its dropout
  float *weight_gradient, *bias_gradient;
};

struct Range {
  int64_t first, end;
};

// The rows of a record are adjacent.
struct Records {
  int64_t count, views;
  const float* factors;  // null for 1
};

// Each takes a layer of a chain, whose input is the layer before it in memory.
struct Kernels {
  int panel;
  void (*pack)(const Layer*, int64_t panel);
  // A batch norm takes all the rows of some panels, and any other layer a tile of all its panels.
  void (*forward)(const Layer*, Range rows, Range panels);
  void (*backward)(const Layer*, Range rows, Range panels);  // fills the deltas of its input
  void (*add_squared_norms)(const Layer*, Range records, int64_t views, double* norms);
  void (*sum_gradients)(const Layer*, const Records&, Range panels, Range input_panels);
};

// SplitMix64's output function (Steele et al., 2014), of the `index`-th state after `key`.
inline __attribute__((always_inline)) uint64_t subkey(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace advmimo::cpu::training

namespace advmimo::cpu {
namespace baseline {
extern const training::Kernels training_kernels;
}
namespace avx2 {
extern const training::Kernels training_kernels;
}
namespace avx512 {
extern const training::Kernels training_kernels;
}
}  // namespace advmimo::cpu
