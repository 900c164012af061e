// A graph as the kernels run it: instructions on vectors of rows, forward and then backward.
// backends/program/ writes them. Sizes and offsets count vectors, so they fit any instruction set.
#pragma once

#include <cstdint>

#include "common/job.h"

namespace advmimo::cpu {

// The numbers of these two are those of backends/program/instructions.py.
enum class Kind : int32_t {
  kProduct,
  kMap,
  kGather,
  kScatter,
  kActivate,
  kClamp,
  kHardClamp,
  kMax,
  kMaxBackward,
  kNormalise,
  kNormaliseBackward,
  kSoftmax,
  kSoftmaxBackward,
  kLogSoftmax,
  kLogSoftmaxBackward,
};
enum class Ending : int32_t { kPlain, kRectify, kRectifyBackward, kTimes };

// What the backward instructions read of the forward ones lies on the tape; the rest, in an arena.
struct Place {
  int64_t offset;  // negative for none
  bool on_tape;
};

// Along one axis of a convolution, output o reads input o * stride - padding + tap * dilation.
struct Axis {
  int32_t inputs, outputs, taps, stride, dilation, padding;
};

// Values lie as [height][width][channels]. A dense layer has one tap.
struct Convolution {
  const float* weight;                     // [outputs, inputs / groups, taps, taps]
  const double *input_gain, *output_gain;  // factors on the weights for each channel, or null
  int32_t inputs, outputs, groups;
  Axis axes[2];
  bool transposed;  // the instruction goes from the outputs' side to the inputs'
};

// Terms of a sum that follow each other both in the input and in the weights.
struct Run {
  int32_t input, term, length;
};

// Where the first input and the first output of one pixel lie.
struct Site {
  int32_t input, output;
};

// The pixels that have the same taps inside the input. So padding takes no memory and no time.
struct Window {
  const Run* runs;
  const Site* sites;
  int32_t run_count, site_count;
};

// Output channels that are computed together.
struct Block {
  const float* weights;  // [bias, then terms][width]
  int32_t first_input, first_output;
};

// Blocks of 1, 2, 4 and 8 channels.
constexpr int kBlockWidths = 4, kWidestBlock = 8;

// A dense layer beside a ReLU, for the sparse products. Panels that do not apply are null.
struct SparseProduct {
  const float* panels;             // where the source is rectified
  const float* transposed_panels;  // where only the result is, going backward
  int32_t first_input, first_output, terms, results;
};

struct PackedProduct {
  const Window* windows;
  const Block* blocks[kBlockWidths];
  int32_t window_count, block_counts[kBlockWidths];
  bool depthwise;  // each channel reads only its own, and a block spans groups
  SparseProduct sparse;
};

struct Instruction {
  Kind kind;
  Ending ending;
  Place source, result, addend, saved, other;
  int32_t size;          // of the result
  const int32_t* table;  // [entries, window] of offsets, where a negative one stands for nothing
  int32_t entries, window;
  const float *centre, *scale, *shift;  // or null
  Activation activation;
  float parameter, second_parameter;
  PackedProduct product;
};

struct Program {
  const Instruction *forward, *backward, *end;
  Place input, output, output_gradient, input_gradient;
  int32_t inputs, outputs;
  int64_t arena_size, tape_size;  // for one vector of rows
  int32_t vectors;                // how many of those are best run together
};

// Both directions for rows of any number, as an autograd function needs them.
struct PassJob {
  const float* x;                // [rows, inputs]
  const float* output_gradient;  // [rows, outputs], or null to go forward
  float* result;                 // the outputs, or else the input gradient
  int64_t rows;
  // Kept from forward to backward for the first vectors of rows. The others go forward again.
  float* tapes;
  int64_t taped_vectors;
};

}  // namespace advmimo::cpu
