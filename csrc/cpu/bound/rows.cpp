#include "cpu/bound/rows.h"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace advmimo::cpu {
namespace {

// What a row costs, roughly, in forward passes.
constexpr double kPassesInBound = 100;

class RowWorker {
 public:
  RowWorker(const PackedNetwork& packed, const RowsJob& job, int most_symbols, Watch& watch)
      : packed_(packed),
        network_(packed.network),
        job_(job),
        most_symbols_(most_symbols),
        memory_(packed, most_symbols, watch) {
    for (int n = 0; n < network_.node_count; ++n) widths_ += network_.nodes[n].width;
    if (job.reads_intervals) {
      known_low_ = arrays_.zeros<float>(network_.neurons);
      known_high_ = arrays_.zeros<float>(network_.neurons);
    }
  }

  void bound(int64_t row) {
    std::vector<int> symbols = job_.regions.moving(row, network_.inputs);
    if (static_cast<int>(symbols.size()) > most_symbols_) symbols.clear();
    const InputRegion region = job_.regions.of_row(row, network_.inputs, symbols);
    const bool reads = job_.reads_intervals, writes = job_.low && !reads;
    if (reads) {
      for_each_node(row, [&](const BoundNode& node, int64_t place) {
        std::copy_n(job_.low + place, node.width, known_low_ + node.offset);
        std::copy_n(job_.high + place, node.width, known_high_ + node.offset);
      });
    }
    BoundState& state = memory_.state;
    const Refinement refinement{!reads, writes, 0, known_low_, known_high_};
    const bool is_finite = packed_.kernels.bounds->bound_nodes(network_, region, refinement, state);
    if (writes) {
      for_each_node(row, [&](const BoundNode& node, int64_t place) {
        for (const auto& [from, to] :
             {std::pair{state.low, job_.low}, std::pair{state.high, job_.high},
              std::pair{state.rounding, job_.rounding}}) {
          std::copy_n(from + node.offset, node.width, to + place);
          if (!is_finite) std::fill_n(to + place, node.width, NAN);
        }
      });
    }
    if (job_.goal.functions) write_planes(row, region, is_finite);
  }

 private:
  template <class Visit>
  void for_each_node(int64_t row, const Visit& visit) const {
    int64_t place = row * widths_;
    for (int n = 0; n < network_.node_count; place += network_.nodes[n++].width) {
      visit(network_.nodes[n], place);
    }
  }

  void write_planes(int64_t row, const InputRegion& region, bool is_finite) {
    const GoalRows& goal = job_.goal;
    const int64_t count = goal.functions, outputs = packed_.last().width;
    const PlaneJob planes{goal.weights + row * goal.row_stride,
                          goal.functions,
                          job_.slopes + row * count * network_.inputs,
                          job_.constants + row * count,
                          job_.limits + row * count,
                          nullptr};
    std::fill_n(planes.slopes, count * network_.inputs, 0);
    std::fill_n(planes.constants, count, INFINITY);
    std::fill_n(planes.limits, count, INFINITY);
    if (!is_finite) return;
    packed_.kernels.bounds->find_planes(network_, region, planes, memory_.state);
    for (int f = 0; f < count; ++f) {
      const double more = goal.allowance(planes.weights + f * outputs, memory_.output(), outputs);
      planes.constants[f] += more, planes.limits[f] += more;
    }
  }

  const PackedNetwork& packed_;
  const BoundNetwork& network_;
  const RowsJob& job_;
  const int most_symbols_;
  BoundMemory memory_;
  Arrays arrays_;
  float *known_low_ = nullptr, *known_high_ = nullptr;
  int64_t widths_ = 0;
};

}  // namespace

std::vector<int> RowRegions::moving(int64_t row, int inputs) const {
  const double *const centres = centre + row * inputs, *const radii = radius + row * inputs;
  double farthest = 0, widest = 0;
  for (int at = 0; at < inputs; ++at) {
    farthest = std::max(farthest, std::abs(centres[at])), widest = std::max(widest, radii[at]);
  }
  std::vector<int> features;
  for (int at = 0; at < inputs; ++at) {
    if (radii[at] > std::min(0x1p-22 * farthest, 0x1p-10 * widest)) features.push_back(at);
  }
  return features;
}

InputRegion RowRegions::of_row(int64_t row, int inputs, const std::vector<int>& symbols) const {
  const auto own = [&](const double* all) { return all ? all + row * inputs : nullptr; };
  return {own(centre),      own(radius),    own(ball_centre),
          own(ball_radius), symbols.data(), static_cast<int>(symbols.size())};
}

double GoalRows::allowance(const double* function, const ValueState& output, int outputs) const {
  double total = 0;
  for (int at = 0; at < outputs; ++at) {
    const double size = output.size[at], error = output.error[at];
    total += std::abs(function[at]) * (relative_error * (size + error) + error + 4.0 * kSmallest);
  }
  return total * (1 + kRoundoff);
}

bool bound_rows(const PackedNetwork& packed, const RowsJob& job, int threads,
                const std::function<bool()>& interrupted) {
  const int64_t rows = job.regions.rows;
  int most_symbols = 0;
  for (int64_t row = 0; row < rows && !job.reads_intervals; ++row) {
    const int count = static_cast<int>(job.regions.moving(row, packed.network.inputs).size());
    if (count <= kMostSymbols) most_symbols = std::max(most_symbols, count);
  }
  Watch watch(interrupted);
  std::atomic<int64_t> next{0};
  const auto work = [&](int) {
    RowWorker worker(packed, job, most_symbols, watch);
    for (int64_t row; !watch.cancelled() && (row = next++) < rows;) worker.bound(row);
  };
  threads = threads_for(packed.multiply_adds * kPassesInBound * rows, rows, threads);
  run_on_threads(threads, work, [&] { watch.cancelled(); });
  return !watch.cancelled();
}

}  // namespace advmimo::cpu
