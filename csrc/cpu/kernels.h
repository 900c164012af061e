// The boundary between the portable code, which allocates and starts threads, and the kernels,
// which are compiled once for each instruction set and use nothing from the standard library.
#pragma once

#include <cstdint>

#include "common/job.h"
#include "cpu/graph/program.h"

namespace advmimo::cpu {

// What a tile holds under L2, as wide as the search. `offset`, `low` and `high` are from the
// centre.
struct BallScratch {
  double *centre, *eps, *offset, *low, *high;
};

// A thread's working memory. Each array is [features][tile rows], 64-byte aligned.
struct Scratch {
  float *x, *low, *high, *step_size, *momentum;  // the search's width
  float* data;                                   // a group's objective data
  float* gradient;                               // the width, padded to whole blocks
  float *front, *back;                           // the widest layer, padded
  float* slopes;                                 // every layer of one network, padded
  float *arenas, *tapes;                         // a program's, for each vector of rows in turn
  BallScratch ball;                              // null under L-infinity
};

// Values are scaled to this for the coarse product, which leaves 18 bits for the weights' sum.
constexpr float kLargestCoarseValue = 8191;

// A matrix for the coarse product.
struct CoarseWeights {
  const uint32_t* pairs;  // [blocks of results][pairs of terms][block], as two 16-bit integers
  const float* units;     // [results], what a 1 is worth
  const float* biases;    // [results], going forward
};

// A layer's weights, padded to whole blocks. Those that a job does not need are null.
struct PackedLayer {
  const float* forward;                           // [output blocks][bias, then inputs][block]
  const float* backward;                          // [input blocks][outputs][block]
  CoarseWeights coarse_forward, coarse_backward;  // where there are any, they are used instead
  const float *forward_panels, *backward_panels;  // beside a ReLU; see panels.h
};

// The steps of one pass over the rows. A tile has one kind of arithmetic, so coarse restarts are
// a second sweep: it begins with a restart, and takes up the results of the first.
struct Sweep {
  int32_t first_step, last_step;
  bool coarse;  // it goes backward in 16 bits
  bool scored;  // at its last point too
};

// How many rows a thread carries at once, so that the threads finish together.
struct Portions {
  int rows;
  int64_t larger_until;  // tiles that begin before this row carry a vector more
};

// One thread's view of a LoopJob.
struct LoopWork {
  const LoopJob* job;
  const PackedLayer* packed;       // for each layer
  const Program* const* programs;  // for each network, or null
  Sweep sweep;
  int64_t* next_row;  // for each group, shared by all threads
  Portions portions;
  Scratch scratch;
  bool (*cancelled)(void* context);  // asked before every step
  void* context;
};

struct BoundKernels;
struct CaseTile;

struct Kernels {
  int lanes;      // floats in a vector
  int tile_rows;  // rows that a thread carries through the network together
  int block;      // features that the matrix product computes together
  bool has_coarse_product;
  void (*attack_group)(const LoopWork&, int group);
  void (*pass_rows)(const Program&, const PassJob&, int64_t first_vector, int vectors,
                    float* arenas, float* spare_tapes);
  // Writes [rows, width] each, and tells whether any step size had to be rounded up.
  bool (*write_boxes)(const Search&, float* low, float* high, float* step_size);
  // These step the rows [first, last) and return how many of them are broken.
  int64_t (*step_float)(const StepJob<float>&, int64_t first, int64_t last);
  int64_t (*step_double)(const StepJob<double>&, int64_t first, int64_t last);
  const BoundKernels* bounds;
  void (*bound_cases)(const CaseTile&);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace advmimo::cpu
