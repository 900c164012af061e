// How a job is cut into launches and tiles, and where everything lies in shared memory.
#pragma once

#include <optional>
#include <vector>

#include "common/job.h"
#include "cuda/launch.h"

namespace advmimo::cuda {

constexpr int kThreads = 256;
// Each thread computes this many features for its rows, and every array is padded to a multiple.
constexpr int kQuad = 4;

// A block's rows, and each thread's share of them. Fewer rows a thread suit narrow layers, and
// more let a thread use each weight that it loads more often.
struct Shape {
  int tile_rows, thread_rows;
};

constexpr Shape kShapes[] = {{64, 4}, {32, 2}, {16, 1}, {32, 4}, {16, 4}, {8, 2}};

// The features that a block computes at once.
ADVMIMO_ALSO_ON_HOST ADVMIMO_INLINE constexpr int pass_width(int tile_rows, int thread_rows) {
  return kQuad * kThreads / (tile_rows / thread_rows);
}

// Weights in one streamed tile. The smallest shape is for GPUs with little shared memory.
ADVMIMO_ALSO_ON_HOST ADVMIMO_INLINE constexpr int stage_weights(int tile_rows) {
  return tile_rows > 8 ? 4096 : 2048;
}

ADVMIMO_ALSO_ON_HOST ADVMIMO_INLINE int padded(int count) {
  return (count + kQuad - 1) / kQuad * kQuad;
}

// The floats between rows of weights: an odd number of quads, so that rows differ in their banks.
ADVMIMO_ALSO_ON_HOST ADVMIMO_INLINE int weight_stride(int inputs) { return padded(inputs) | kQuad; }

constexpr int kAbsent = -1;

// Offsets in floats. Arrays of features are [features][tile rows].
struct Layout {
  int x, gradient;
  int low, high;  // kAbsent where streaming, since the box is then cheap to work out again
  int momentum;   // or kAbsent
  int values[2];  // layers write to each in turn
  int slopes;     // of one network's activations
  int norms, frozen, keeps;  // [tile rows]
  int weights;               // a whole group's if resident, else two stages
  int stage_floats;          // 0 if resident
  int floats;                // in all
};

// The kernel's one argument. It holds the job's arrays itself, so that nothing is copied to the
// device and a captured graph stays valid; CUDA allows 4 KiB.
struct Launch {
  static constexpr int kMaxLayers = 80, kMaxNetworks = 24, kMaxGroups = 12;
  Layer layers[kMaxLayers];
  Network networks[kMaxNetworks];
  Group groups[kMaxGroups];
  int32_t group_count;
  Search search;
  Outcome outcome;
  Layout layout;
};
static_assert(sizeof(Launch) <= 4096);

struct PlannedLaunch {
  Launch launch;
  int shape;  // in kShapes
};

// Nothing if some group fits in no way.
std::optional<std::vector<PlannedLaunch>> plan(const LoopJob& job, const Limits& limits);

}  // namespace advmimo::cuda
