// How a job is cut into launches and tiles, and where everything lies in memory.
#pragma once

#include <optional>
#include <vector>

#include "common/job.h"
#include "cuda/launch.h"

namespace advmimo::cuda {

constexpr int kWarp = 32, kThreads = 256;
// A warp computes a panel of features for all of a tile's rows: each of its threads a quad of
// those features, for one of kRowSlots shares of the rows.
constexpr int kPanel = 32, kQuad = 4, kRowSlots = kWarp / (kPanel / kQuad);
constexpr int kTileRows[] = {32, 16, 8, 4};
// Sums run over a multiple of this many features, and read as many weights past their end.
constexpr int kDepthUnit = 8;

#define ADVMIMO_PLAN ADVMIMO_ALSO_ON_HOST ADVMIMO_INLINE constexpr

ADVMIMO_PLAN int padded(unsigned features) {
  return (features + kDepthUnit - 1) / kDepthUnit * kDepthUnit;
}

ADVMIMO_PLAN int panels(unsigned features) { return (features + kPanel - 1) / kPanel; }

// Packed weights are [panels][depth][kPanel], and 0 past the layer's edges. The forward pass's
// come first, with each panel's biases before its weights; then those of the backward pass.
ADVMIMO_PLAN int64_t forward_floats(const Layer& layer) {
  return int64_t{panels(layer.outputs)} * (1 + padded(layer.inputs)) * kPanel;
}

ADVMIMO_PLAN int64_t packed_floats(const Layer& layer) {
  return forward_floats(layer) + int64_t{panels(layer.inputs)} * padded(layer.outputs) * kPanel;
}

// The floats between a layer's features in shared memory; the extra quad spreads them over banks.
ADVMIMO_PLAN int value_pitch(int tile_rows) { return tile_rows + kQuad; }

// Weights are loaded this many features before their use, as far as the registers allow.
ADVMIMO_PLAN int weights_ahead(int tile_rows) {
  return tile_rows >= 16 ? kDepthUnit / 2 : kDepthUnit;
}

// The most blocks of kThreads that a multiprocessor's registers hold.
constexpr int kFullBlocks = 2;

// The floats that a region keeps for each feature of a row: a box's ends, or three doubles.
ADVMIMO_PLAN int region_floats(Norm norm) { return norm == Norm::kL2 ? 6 : 2; }

// An offset in floats, into shared memory or the block's scratch.
struct Place {
  int offset;
  bool on_chip;
};

struct Layout {
  int values[2];  // on chip, [features][value_pitch]: layers write to each in turn
  int row_state;  // on chip
  // These are [features][tile rows].
  Place iterate;  // x, gradient, the region's arrays, and momentum if there is any
  Place slopes;   // of one network's activations
  int shared_floats, scratch_floats;
};

// What the threads of a block tell each other about its rows, or have no register to spare for.
template <int kRows>
struct RowState {
  float value[kRows], kept[kRows], gradient_norm[kRows], flat[kRows], frozen[kRows], keeps[kRows];
};

// The kernels' one argument. It holds the job's arrays itself, so that nothing is copied to the
// device and a captured graph stays valid; CUDA allows 4 KiB.
struct Launch {
  static constexpr int kMaxLayers = 80, kMaxNetworks = 24, kMaxGroups = 12;
  Layer layers[kMaxLayers];
  Network networks[kMaxNetworks];
  Group groups[kMaxGroups];
  int32_t first_packed[kMaxNetworks];  // each network's offset in `packed`
  int32_t network_count, group_count;
  float *packed, *scratch;
  Search search;
  Outcome outcome;
  Float64Rows float64_rows;
  Norm norm;
  Layout layout;
};
static_assert(sizeof(Launch) + sizeof(void*) <= 4096);

struct PlannedLaunch {
  Launch launch;  // without `packed` and `scratch`
  Tiling tiling;
  int blocks;
  double step_seconds;  // by the estimate
  int64_t packed_floats;
};

// Nothing if some group fits in no way.
std::optional<std::vector<PlannedLaunch>> plan(const LoopJob& job, const Limits& limits,
                                               const std::optional<Tiling>& forced);

}  // namespace advmimo::cuda
