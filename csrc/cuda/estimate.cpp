#include "cuda/estimate.h"

#include <algorithm>
#include <cmath>

namespace advmimo::cuda {
namespace {

// These are assumed, not measured: round figures for one multiprocessor of an H100, in its cycles.
// Of the real device only the number of multiprocessors and their shared memory count.
constexpr double kCyclesASecond = 1.75e9, kMicrosecond = 1e-6 * kCyclesASecond;
constexpr double kSchedulers = 4, kLanes = kSchedulers * kWarp;
constexpr double kL2BytesACycle = 32, kMemoryBytesACycle = 12;
constexpr double kL1Latency = 35, kL2Latency = 260;

// The whole-loop kernel: the share of cycles in which a scheduler with work issues it, and the
// instructions for a layer's output, and for an input's step or an output's score.
constexpr double kIssueShare = 0.9, kFinishInstructions = 12, kRowInstructions = 32;
// The share of the lesser limits on its speed that the greatest does not hide.
constexpr double kUnhidden = 0.25;

// Torch: cuBLAS's share of the peak, and its gain from TF32; an operation's cost to the host, and
// its least on the device; the operations of an objective and a step, each a pass over 3 arrays.
constexpr double kCublasShare = 0.8, kTf32Gain = 4;
constexpr double kHostCycles = 8 * kMicrosecond, kLeastDeviceCycles = 3 * kMicrosecond;
constexpr int kObjectiveOperations = 8, kBoxOperations = 4, kBallOperations = 25;

// Of a Launch or a LoopJob.
template <class Job, class Visit>
void each_layer(const Job& job, const Group& group, const Visit& visit) {
  for (int n = 0; n < group.networks; ++n) {
    const Network& network = job.networks[group.first_network + n];
    for (int l = 0; l < network.layers; ++l) visit(job.layers[network.first_layer + l]);
  }
}

// The cycles that a tile's step takes if only one thing limits it.
struct TileCycles {
  double issue = 0;    // of all its instructions
  double weights = 0;  // to come from the L2 cache
  double chain = 0;    // of its busiest warp, from barrier to barrier
};

TileCycles tile_cycles(const Launch& launch, const Group& group, const Tiling& tiling,
                       bool streams) {
  const double rows = tiling.rows, latency = streams ? kL2Latency : kL1Latency;
  // For each input of a panel: the multiply-adds, the loads of weights and values, and the loop.
  const double instructions = rows + 1 + std::max(1.0, rows / (kRowSlots * kQuad)) + 0.5;
  const double wait = latency / (2 * weights_ahead(tiling.rows));
  const double finish = kFinishInstructions * rows;
  const double row_work =
      kRowInstructions * rows / kWarp * (launch.search.width + group.networks * group.outputs);
  TileCycles cycles{row_work, 0, row_work / tiling.warps};
  const auto product = [&](int inputs, int outputs) {
    const double depth = padded(inputs), count = panels(outputs);
    cycles.issue += count * (depth * instructions + finish);
    if (streams) cycles.weights += count * depth * kPanel * sizeof(float) / kL2BytesACycle;
    cycles.chain +=
        std::ceil(count / tiling.warps) * (latency + depth * std::max(instructions, wait) + finish);
  };
  each_layer(launch, group, [&](const Layer& layer) {
    product(layer.inputs, layer.outputs);
    product(layer.outputs, layer.inputs);
  });
  cycles.issue /= kSchedulers * kIssueShare;
  return cycles;
}

}  // namespace

bool streams_weights(const Launch& launch, const Limits& limits) {
  return std::any_of(launch.groups, launch.groups + launch.group_count, [&](const Group& group) {
    int64_t bytes = 0;
    each_layer(launch, group,
               [&](const Layer& layer) { bytes += packed_floats(layer) * sizeof(float); });
    // The cache and shared memory are one store.
    return bytes > limits.shared_bytes / 2;
  });
}

double loop_step_seconds(const Launch& launch, const Tiling& tiling, int64_t tiles, int resident,
                         const Limits& limits) {
  // The busiest multiprocessor sets the time. It has its share of each group, and at least a tile.
  const double own = std::ceil(static_cast<double>(tiles) / limits.multiprocessors);
  const bool streams = streams_weights(launch, limits);
  const auto time = [&](const TileCycles& tile, double count) {
    const double issue = count * tile.issue, weights = count * tile.weights;
    const double chain = std::ceil(count / resident) * tile.chain;
    const double greatest = std::max({issue, weights, chain});
    return greatest + kUnhidden * (issue + weights + chain - greatest);
  };
  double mean = 0, slowest = 0;
  for (int g = 0; g < launch.group_count; ++g) {
    const TileCycles tile = tile_cycles(launch, launch.groups[g], tiling, streams);
    mean += time(tile, own) / launch.group_count;
    slowest = std::max(slowest, time(tile, std::min(own, 1.0)));
  }
  return std::max(mean, slowest) / kCyclesASecond;
}

double cublas_step_seconds(const LoopJob& job, const Limits& limits, bool tf32) {
  const double rows = static_cast<double>(job.search.rows);
  const double products_a_cycle =
      limits.multiprocessors * kLanes * kCublasShare * (tf32 ? kTf32Gain : 1);
  const double floats_a_cycle = limits.multiprocessors * kMemoryBytesACycle / sizeof(float);
  double host = 0, device = 0;
  const auto operations = [&](int count, double floats, double products = 0) {
    host += count * kHostCycles;
    device += count *
              std::max({kLeastDeviceCycles, floats / floats_a_cycle, products / products_a_cycle});
  };
  for (int g = 0; g < job.group_count; ++g) {
    const Group& group = job.groups[g];
    each_layer(job, group, [&](const Layer& layer) {
      const double weights = static_cast<double>(layer.inputs) * layer.outputs;
      operations(2, weights + rows * (layer.inputs + layer.outputs), rows * weights);
      // An activation passes over 2 arrays going forward, and 3 going back.
      if (layer.activation != Activation::kNone) operations(2, 2.5 * rows * layer.outputs);
    });
    operations(kObjectiveOperations, 3 * rows * group.networks * group.outputs);
    operations(job.norm == Norm::kL2 ? kBallOperations : kBoxOperations,
               3 * rows * job.search.width);
  }
  // The host runs ahead of the device.
  return std::max(host, device) / kCyclesASecond;
}

}  // namespace advmimo::cuda
