#include "cuda/plan.h"

#include <algorithm>
#include <iterator>

namespace advmimo::cuda {
namespace {

// The most that any group of a launch needs: features a row, and floats of weights.
struct Needs {
  int64_t values[2] = {0, 0};
  int64_t slopes = 0, weights = 0, widest = 0;
};

Needs survey(const Launch& launch) {
  Needs needs;
  for (const Group* group = launch.groups; group < launch.groups + launch.group_count; ++group) {
    int64_t weights = 0;
    for (int n = 0; n < group->networks; ++n) {
      const Network& network = launch.networks[group->first_network + n];
      if (network.input_shift) {
        needs.values[1] = std::max(needs.values[1], round_up(launch.search.width, kQuad));
      }
      int64_t slopes = 0;
      for (int l = 0; l < network.layers; ++l) {
        const Layer& layer = launch.layers[network.first_layer + l];
        const int64_t outputs = round_up(layer.outputs, kQuad);
        needs.values[l % 2] = std::max(needs.values[l % 2], outputs);
        needs.widest = std::max(needs.widest, outputs);
        slopes += layer.activation == Activation::kNone ? 0 : outputs;
        weights += outputs * weight_stride(layer.inputs);
      }
      needs.slopes = std::max(needs.slopes, slopes);
    }
    needs.weights = std::max(needs.weights, weights);
  }
  return needs;
}

std::optional<Layout> lay_out(const Search& search, const Needs& needs, Shape shape, bool resident,
                              int shared_bytes) {
  int64_t used = 0;
  const auto take = [&used](int64_t floats) { return static_cast<int>((used += floats) - floats); };
  const int64_t rows = shape.tile_rows, inputs = round_up(search.width, kQuad) * rows;
  Layout layout{};
  layout.x = take(inputs);
  layout.gradient = take(inputs);
  layout.low = resident ? take(inputs) : kAbsent;
  layout.high = resident ? take(inputs) : kAbsent;
  layout.momentum = search.momentum ? take(inputs) : kAbsent;
  layout.values[0] = take(needs.values[0] * rows);
  layout.values[1] = take(needs.values[1] * rows);
  layout.slopes = take(needs.slopes * rows);
  layout.norms = take(rows);
  layout.frozen = take(rows);
  layout.keeps = take(rows);
  // A tile is a pass wide, one way round or the other, with each row padded by a quad.
  const int pass = pass_width(shape.tile_rows, shape.thread_rows);
  layout.stage_floats = resident ? 0 : stage_weights(shape.tile_rows) + kQuad * pass;
  layout.weights = take(resident ? needs.weights : 2 * layout.stage_floats);
  layout.floats = take(0);
  if (used > shared_bytes / static_cast<int>(sizeof(float))) return std::nullopt;
  return layout;
}

// Prefers weights that stay on chip; then passes no wider than the layers; then the largest tile
// that still gives most multiprocessors a block, or else the smallest.
bool choose_shape(PlannedLaunch& planned, const Limits& limits) {
  Launch& launch = planned.launch;
  const Needs needs = survey(launch);
  for (const bool resident : {true, false}) {
    for (const bool any_pass : {false, true}) {
      bool found = false;
      for (int index = 0; index < static_cast<int>(std::size(kShapes)); ++index) {
        const Shape shape = kShapes[index];
        const int pass = pass_width(shape.tile_rows, shape.thread_rows);
        const bool suits = needs.widest <= 128 ? pass == 64 : shape.thread_rows == 4;
        if (!suits && !any_pass) continue;
        const auto layout = lay_out(launch.search, needs, shape, resident, limits.shared_bytes);
        if (!layout) continue;
        launch.layout = *layout;
        planned.shape = index;
        found = true;
        const int64_t tiles = round_up(launch.search.rows, shape.tile_rows) / shape.tile_rows;
        if (4 * tiles * launch.group_count >= 3 * limits.multiprocessors) return true;
      }
      if (found) return true;
    }
  }
  return false;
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
  const int64_t row = first * job.search.rows;
  launch.search = job.search;
  if (launch.search.start) launch.search.start += row * job.search.width;
  const Outcome& all = job.outcome;
  launch.outcome = {all.x_adv + row * job.search.width, all.value + row, all.success + row,
                    all.broken + first};
  return launch;
}

}  // namespace

std::optional<std::vector<PlannedLaunch>> plan(const LoopJob& job, const Limits& limits) {
  std::vector<PlannedLaunch> launches;
  for (int first = 0; first < job.group_count; first += launches.back().launch.group_count) {
    launches.push_back({gather(job, first), 0});
    if (!launches.back().launch.group_count || !choose_shape(launches.back(), limits)) {
      return std::nullopt;
    }
  }
  return launches;
}

}  // namespace advmimo::cuda
