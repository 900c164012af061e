#include "cpu/launch.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "common/activations.h"
#include "cpu/arrays.h"
#include "cpu/packing.h"
#include "cpu/threads.h"

namespace advmimo::cpu {
namespace {

// What stepping one element costs, in multiply-adds.
constexpr double kStepCost = 20;
// The same for packing one weight.
constexpr double kPackingCost = 50;
// A narrower layer gains nothing from 16 bits, and a wider one's sums leave each weight too few.
constexpr int kNarrowestCoarse = 32, kWidestCoarse = 2048;
// With fewer passes of a row, the sparse products would not repay their packing.
constexpr double kFewestSparsePasses = 512;
constexpr Activation kRelu = Known<activation_number("relu")>::kind;

// What a job needs, in features for each row of a tile.
struct Needs {
  int64_t widest = 0, slopes = 0, data = 0, arena = 0, tape = 0;
  int tile_rows = 0;
  double multiply_adds = 0;  // for one row of every group, forward
  bool finite = true;
};

Needs survey(const LoopJob& job, const Programs& programs, const Kernels& kernels) {
  const int block = kernels.block;
  Needs needs;
  needs.tile_rows = kernels.tile_rows;
  needs.finite = all_finite(job.search.x, job.search.rows * job.search.width);
  needs.widest = programs.empty() ? round_up(job.search.width, block) : 0;
  for (const Group* group = job.groups; group < job.groups + job.group_count; ++group) {
    needs.data = std::max(needs.data, int64_t{group->networks} * group->outputs);
    for (int n = 0; programs.empty() && n < group->networks; ++n) {
      const Network& network = job.networks[group->first_network + n];
      needs.finite &= all_finite(network.input_shift, job.search.width);
      int64_t slopes = 0;
      for (int l = 0; l < network.layers; ++l) {
        const Layer& layer = job.layers[network.first_layer + l];
        const int64_t weights = int64_t{layer.inputs} * layer.outputs;
        needs.finite &= all_finite(layer.weight, weights) && all_finite(layer.bias, layer.outputs);
        needs.multiply_adds += weights;
        needs.widest = std::max(needs.widest, round_up(layer.outputs, block));
        slopes += round_up(layer.outputs, block);
      }
      needs.slopes = std::max(needs.slopes, slopes);
    }
  }
  for (const PackedProgram* packed : programs) {
    const Program& program = packed->program;
    needs.multiply_adds += packed->multiply_adds / 2;
    needs.widest = std::max<int64_t>(needs.widest, program.outputs);
    needs.arena = std::max(needs.arena, program.arena_size);
    needs.tape = std::max(needs.tape, program.tape_size);
    needs.tile_rows = std::min(needs.tile_rows, program.vectors * kernels.lanes);
  }
  return needs;
}

// Zeroed, because lanes that hold no row are computed too, and rubbish can be slow.
Scratch make_scratch(Arrays& arrays, const Needs& needs, const LoopJob& job,
                     const Kernels& kernels) {
  const int64_t width = job.search.width;
  const auto tile = [&](int64_t features) {
    return arrays.zeros<float>(features * kernels.tile_rows);
  };
  const auto ball = [&] {
    return job.norm == Norm::kL2 ? arrays.zeros<double>(width * kernels.tile_rows) : nullptr;
  };
  return {tile(width),
          tile(width),
          tile(width),
          tile(width),
          tile(job.search.momentum ? width : 0),
          tile(needs.data),
          tile(round_up(width, kernels.block)),
          tile(needs.widest),
          tile(needs.slopes ? needs.widest : 0),
          tile(needs.slopes),
          arrays.make<float>(needs.arena * needs.tile_rows),
          arrays.make<float>(needs.tape * needs.tile_rows),
          {ball(), ball(), ball(), ball(), ball()}};
}

bool needs_scores(const Search& search) {
  return !search.points_only || search.early_stop || search.schedule;
}

// Packs each layer for the first sweep, on as many threads as there are `arrays`. A first layer
// goes forward in float32: its inputs may have any scales, and a budget may be small beside them.
std::vector<PackedLayer> pack_layers(const LoopJob& job, const Kernels& kernels,
                                     std::vector<Arrays>& arrays) {
  const Search& search = job.search;
  const bool coarse = search.coarse && kernels.has_coarse_product && !needs_scores(search);
  std::vector<PackedLayer> packed(job.layer_count);
  const bool sparse = search.rows * (search.steps + 1.0) >= kFewestSparsePasses;
  std::vector<bool> is_first(coarse || sparse ? job.layer_count : 0);
  for (int g = 0; !is_first.empty() && g < job.group_count; ++g) {
    for (int n = 0; n < job.groups[g].networks; ++n) {
      is_first[job.networks[job.groups[g].first_network + n].first_layer] = true;
    }
  }
  std::atomic<int> next{0};
  const auto pack = [&](int t) {
    for (int l; (l = next++) < job.layer_count;) {
      const Layer& layer = job.layers[l];
      const auto [narrow, wide] = std::minmax(layer.inputs, layer.outputs);
      const bool is_coarse = coarse && narrow >= kNarrowestCoarse && wide <= kWidestCoarse;
      const auto forward = is_coarse && !is_first[l] ? pack_coarse_forward : pack_forward;
      const auto backward = is_coarse ? pack_coarse_backward : pack_backward;
      forward(layer, kernels.block, arrays[t], packed[l]);
      if (search.steps > 0) backward(layer, kernels.block, arrays[t], packed[l]);
      if (!sparse || is_coarse) continue;
      if (!is_first[l] && job.layers[l - 1].activation == kRelu) {
        pack_forward_panels(layer, kernels.lanes, arrays[t], packed[l]);
      }
      if (search.steps > 0 && layer.activation == kRelu) {
        pack_backward_panels(layer, kernels.lanes, arrays[t], packed[l]);
      }
    }
  };
  run_on_threads(static_cast<int>(arrays.size()), pack, [] {});
  return packed;
}

std::vector<Sweep> plan_sweeps(const Search& search, bool has_coarse_product) {
  if (search.coarse_restarts && has_coarse_product && search.schedule && !search.momentum) {
    for (int32_t step = 0; step < search.steps; ++step) {
      if (search.schedule[step] < 0) {
        return {{0, step, false, true}, {step + 1, search.steps, true, true}};
      }
    }
  }
  return {{0, search.steps, false, needs_scores(search)}};
}

// Cuts a group into tiles of nearly one size, the same number for each thread that it will have.
Portions plan_portions(const LoopJob& job, const Kernels& kernels, int tile_rows, int threads) {
  const int64_t vectors = round_up(job.search.rows, kernels.lanes) / kernels.lanes;
  const int64_t fewest_tiles = round_up(job.search.rows, tile_rows) / tile_rows;
  const int sharers = threads / std::gcd(threads, job.group_count);
  const int64_t tiles = std::min(vectors, round_up(fewest_tiles, sharers));
  const int rows = static_cast<int>(vectors / tiles) * kernels.lanes;
  return {rows, vectors % tiles * (rows + kernels.lanes)};
}

template <class Number, class Step>
void step_on_threads(const StepJob<Number>& job, Step step, int threads) {
  const double elements = job.gradient ? static_cast<double>(job.rows) * job.width : 0;
  threads = threads_for(elements * kStepCost, job.rows, threads);
  std::atomic<int64_t> broken{0};
  run_on_threads(
      threads,
      [&](int t) { broken += step(job, job.rows * t / threads, job.rows * (t + 1) / threads); },
      [] {});
  *job.broken = broken;
}

}  // namespace

Status run_loop(const LoopJob& job, const Programs& programs, const Kernels& kernels, int threads,
                const std::function<bool()>& interrupted) {
  const Search& search = job.search;
  const Needs needs = survey(job, programs, kernels);
  if (!needs.finite) return Status::kNotFinite;
  if (search.rows == 0) return Status::kDone;

  Arrays arrays;
  std::vector<Arrays> weights(
      threads_for(needs.multiply_adds * kPackingCost, job.layer_count, threads));
  std::vector<PackedLayer> packed = pack_layers(job, kernels, weights);

  const int64_t padded_rows = round_up(search.rows, kernels.lanes);
  const int64_t vectors = padded_rows / kernels.lanes * job.group_count;
  const double work = needs.multiply_adds * padded_rows * (2.0 * search.steps + 1);
  threads = threads_for(work, vectors, threads);
  const Portions portions = plan_portions(job, kernels, needs.tile_rows, threads);

  Watch watch(interrupted);
  const auto cancelled = [](void* context) { return static_cast<Watch*>(context)->cancelled(); };
  std::vector<int64_t> next_row(job.group_count);
  std::vector<const Program*> plain;
  for (const PackedProgram* each : programs) plain.push_back(&each->program);
  std::vector<LoopWork> works;
  for (int t = 0; t < threads; ++t) {
    works.push_back({&job, packed.data(), plain.empty() ? nullptr : plain.data(), Sweep{},
                     next_row.data(), portions, make_scratch(arrays, needs, job, kernels),
                     cancelled, &watch});
  }
  // Threads begin at different groups, and each helps with the others once its own is done.
  const auto attack_groups = [&](int t) {
    const int64_t first = int64_t{t} * job.group_count / threads;
    for (int g = 0; g < job.group_count; ++g) {
      kernels.attack_group(works[t], static_cast<int>((first + g) % job.group_count));
    }
  };
  for (const Sweep& sweep : plan_sweeps(search, kernels.has_coarse_product && programs.empty())) {
    for (int l = 0; l < job.layer_count && sweep.coarse; ++l) {
      pack_coarse_backward(job.layers[l], kernels.block, arrays, packed[l]);
    }
    for (LoopWork& each : works) each.sweep = sweep;
    std::fill(next_row.begin(), next_row.end(), 0);
    run_on_threads(threads, attack_groups, [&] { watch.cancelled(); });
  }
  return watch.cancelled() ? Status::kInterrupted : Status::kDone;
}

void run_step(const StepJob<float>& job, const Kernels& kernels, int threads) {
  step_on_threads(job, kernels.step_float, threads);
}

void run_step(const StepJob<double>& job, const Kernels& kernels, int threads) {
  step_on_threads(job, kernels.step_double, threads);
}

}  // namespace advmimo::cpu
