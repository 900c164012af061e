#include "cuda/plan.h"

#include <algorithm>
#include <iterator>

#include "cuda/estimate.h"

namespace advmimo::cuda {
namespace {

// The most that any network of a launch needs, in features a row.
struct Needs {
  int64_t values[2] = {0, 0};
  int64_t slopes = 0;
  int most_panels = 1;  // of a layer
};

Needs survey(const Launch& launch) {
  Needs needs;
  needs.values[1] = padded(launch.search.width);
  for (int n = 0; n < launch.network_count; ++n) {
    const Network& network = launch.networks[n];
    int64_t slopes = 0;
    for (int l = 0; l < network.layers; ++l) {
      const Layer& layer = launch.layers[network.first_layer + l];
      const int64_t outputs = padded(layer.outputs);
      needs.values[l % 2] = std::max(needs.values[l % 2], outputs);
      needs.most_panels = std::max(needs.most_panels, panels(layer.outputs));
      slopes += layer.activation == Activation::kNone ? 0 : outputs;
    }
    needs.slopes = std::max(needs.slopes, slopes);
  }
  return needs;
}

std::optional<Layout> lay_out(const Launch& launch, const Needs& needs, const Tiling& tiling,
                              int shared_bytes) {
  int64_t used[2] = {0, 0};  // of the scratch, and of shared memory
  const auto take = [&used](int64_t floats, bool on_chip = true) {
    return Place{static_cast<int>((used[on_chip] += floats) - floats), on_chip};
  };
  const int64_t rows = tiling.rows,
                iterate_arrays = 2 + region_floats(launch.norm) + launch.search.momentum;
  Layout layout{};
  layout.values[0] = take(needs.values[0] * value_pitch(tiling.rows)).offset;
  layout.values[1] = take(needs.values[1] * value_pitch(tiling.rows)).offset;
  layout.row_state = take(rows * sizeof(RowState<1>) / sizeof(float)).offset;
  layout.iterate =
      take(iterate_arrays * padded(launch.search.width) * rows, tiling.iterate_on_chip);
  layout.slopes = take(needs.slopes * rows, tiling.slopes_on_chip);
  if (used[true] > shared_bytes / static_cast<int>(sizeof(float))) return std::nullopt;
  layout.shared_floats = static_cast<int>(used[true]);
  layout.scratch_floats = static_cast<int>(round_up(used[false], kPanel));
  return layout;
}

// How many blocks one multiprocessor holds at a time.
int resident_blocks(const Tiling& tiling, const Layout& layout, const Limits& limits) {
  constexpr int kReservedBytes = 1024;  // by the driver, for each block
  const int bytes = layout.shared_floats * static_cast<int>(sizeof(float)) + kReservedBytes;
  return std::min(kFullBlocks * (kThreads / kWarp) / tiling.warps,
                  (limits.shared_bytes + kReservedBytes) / bytes);
}

int64_t count_tiles(const Launch& launch, int tile_rows) {
  return round_up(launch.search.rows, tile_rows) / tile_rows * launch.group_count;
}

bool adopt(PlannedLaunch& planned, const Tiling& tiling, const Limits& limits) {
  Launch& launch = planned.launch;
  const auto layout = lay_out(launch, survey(launch), tiling, limits.shared_bytes);
  constexpr int64_t kMostTiles = int64_t{1} << 30;  // the kernel counts them in 32 bits
  const int64_t tiles = count_tiles(launch, tiling.rows);
  if (!layout || tiles > kMostTiles) return false;
  launch.layout = *layout;
  planned.tiling = tiling;
  const int resident = resident_blocks(tiling, *layout, limits);
  planned.blocks = static_cast<int>(std::min<int64_t>(tiles, resident * limits.multiprocessors));
  planned.step_seconds = loop_step_seconds(launch, tiling, tiles, resident, limits);
  return true;
}

// Tiles of that many rows, with as much on chip as costs the device no block.
bool adopt_rows(PlannedLaunch& planned, int rows, const Limits& limits) {
  const int warps = std::min(survey(planned.launch).most_panels, kThreads / kWarp);
  if (!adopt(planned, {rows, warps, false, false}, limits)) return false;
  for (const Tiling& nearer : {Tiling{rows, warps, true, true}, {rows, warps, true, false}}) {
    PlannedLaunch trial = planned;
    if (adopt(trial, nearer, limits) && trial.blocks == planned.blocks) {
      planned = trial;
      break;
    }
  }
  return true;
}

// The tile that is fastest by the estimate.
bool choose_tiling(PlannedLaunch& planned, const Limits& limits) {
  bool fits = false;
  for (const int rows : kTileRows) {
    // From the L2 cache, weights come no faster than 8 rows use them.
    if (fits && rows < 8 && streams_weights(planned.launch, limits)) break;
    PlannedLaunch trial = planned;
    if (!adopt_rows(trial, rows, limits)) continue;
    if (!fits || trial.step_seconds < planned.step_seconds) planned = trial;
    fits = true;
  }
  return fits;
}

// A null array stays null.
template <class Number>
void skip(Number*& array, int64_t count) {
  if (array) array += count;
}

// As many groups from `first` on as one kernel argument holds; possibly none.
Launch gather(const LoopJob& job, int first) {
  Launch launch{};
  int networks = 0, layers = 0;
  for (int g = first; g < job.group_count && launch.group_count < Launch::kMaxGroups; ++g) {
    Group group = job.groups[g];
    const Network* members = job.networks + group.first_network;
    int64_t depth = 0;
    for (int n = 0; n < group.networks; ++n) depth += members[n].layers;
    if (networks + group.networks > Launch::kMaxNetworks || layers + depth > Launch::kMaxLayers) {
      break;
    }
    group.first_network = networks;
    launch.groups[launch.group_count++] = group;
    for (int n = 0; n < group.networks; ++n) {
      launch.networks[networks++] = {members[n].input_shift, layers, members[n].layers};
      std::copy_n(job.layers + members[n].first_layer, members[n].layers, launch.layers + layers);
      layers += members[n].layers;
    }
  }
  launch.network_count = networks;
  const int64_t row = first * job.search.rows;
  launch.search = job.search;
  launch.norm = job.norm;
  Float64Rows& exact = launch.float64_rows = job.float64_rows;
  Outcome& outcome = launch.outcome = job.outcome;
  skip(launch.search.start, row * job.search.width);
  skip(exact.start, row * job.search.width);
  skip(exact.x_adv, row * job.search.width);
  skip(outcome.x_adv, row * job.search.width);
  skip(outcome.value, row);
  skip(outcome.success, row);
  skip(outcome.stuck, row);
  skip(outcome.broken, first);
  return launch;
}

// Gives each network its place among the packed weights, unless there are too many to index.
bool place_weights(PlannedLaunch& planned) {
  constexpr int64_t kMostFloats = int64_t{1} << 30;
  Launch& launch = planned.launch;
  int64_t floats = 0;
  for (int n = 0; n < launch.network_count; ++n) {
    const Network& network = launch.networks[n];
    launch.first_packed[n] = static_cast<int32_t>(floats);
    for (int l = 0; l < network.layers; ++l) {
      floats += packed_floats(launch.layers[network.first_layer + l]);
    }
  }
  planned.packed_floats = floats + kDepthUnit * kPanel;
  return floats <= kMostFloats;
}

}  // namespace

std::optional<std::vector<PlannedLaunch>> plan(const LoopJob& job, const Limits& limits,
                                               const std::optional<Tiling>& forced) {
  std::vector<PlannedLaunch> launches;
  for (int first = 0; first < job.group_count; first += launches.back().launch.group_count) {
    PlannedLaunch& planned = launches.emplace_back();
    planned.launch = gather(job, first);
    if (!planned.launch.group_count || !place_weights(planned)) return std::nullopt;
    if (!(forced ? adopt(planned, *forced, limits) : choose_tiling(planned, limits))) {
      return std::nullopt;
    }
  }
  return launches;
}

}  // namespace advmimo::cuda
