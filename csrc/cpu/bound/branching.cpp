#include "cpu/bound/branching.h"

#include <atomic>
#include <chrono>

#include "cpu/bound/frontier.h"
#include "cpu/bound/reduction.h"
#include "cpu/threads.h"

namespace advmimo::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// For the open cases of all threads, and as much again for their tiles.
constexpr int64_t kMostBytes = int64_t{1} << 30;

// Each function that must hold has a root of its own. If any will do, the first starts.
std::vector<OpenCase> roots_of(const ReducedNetwork& network) {
  const CaseNetwork& net = network.view();
  const CaseNode& goal = net.nodes[net.node_count - 1];
  const auto whole = std::make_shared<const std::vector<float>>(network.root());
  std::vector<OpenCase> roots;
  for (int function = 0; function < (net.needs_all ? goal.width : 1); ++function) {
    roots.push_back({INFINITY, whole, {goal.first + function, 0}, false, true});
  }
  return roots;
}

struct Row {
  Row(const BranchingJob& job, int64_t row, int block, int threads)
      : index(row),
        network(job, row, block),
        frontier(roots_of(network), job.thresholds[row], most_open(job, threads)) {}

  int64_t most_open(const BranchingJob& job, int threads) const {
    const int64_t case_bytes = sizeof(float) * network.root().size();
    return std::min(job.most_open, kMostBytes / threads / case_bytes);
  }

  const int64_t index;
  const ReducedNetwork network;
  Frontier frontier;
};

int64_t most_places(const BranchingJob& job) {
  int64_t places = 0;
  for (const BranchingNode& node : job.nodes) places += round_up(node.width, kPlaceUnit);
  return places;
}

// A thread's tile, and the way of cases into its lanes and out again.
class TileWorker {
 public:
  TileWorker(const BranchingJob& job, const Kernels& kernels, std::function<bool()> cancelled)
      : kernels_(kernels), stride_(kernels.tile_rows), cancelled_(std::move(cancelled)) {
    const int64_t numbers = most_places(job) * stride_;
    tile_.cases = arrays_.make<float>(kCaseFields * numbers);
    tile_.scratch = arrays_.zeros<float>(kCaseScratchFields * numbers);
    tile_.reached = arrays_.zeros<bool>(static_cast<int64_t>(job.nodes.size()));
    tile_.outcomes = arrays_.make<CaseOutcome>(stride_);
    tile_.points = arrays_.make<float>(job.nodes[0].width * stride_);
    tile_.cancelled = [](void* self) { return static_cast<TileWorker*>(self)->cancelled_(); };
    tile_.context = this;
  }

  std::vector<BoundedCase> bound(const CaseNetwork& net, const std::vector<OpenCase>& cases,
                                 double threshold) {
    const int count = static_cast<int>(cases.size());
    tile_.network = &net, tile_.count = count, tile_.is_root = false;
    tile_.threshold = static_cast<float>(std::clamp<double>(threshold, -kLargest, kLargest));
    const auto cuts_features = [](const OpenCase& each) { return each.features_matter; };
    tile_.is_thorough = 2 * std::count_if(cases.begin(), cases.end(), cuts_features) >= count;
    for (int lane = 0; lane < round_up(count, kernels_.lanes); ++lane) {
      load(cases[lane % count], lane);
    }
    kernels_.bound_cases(tile_);
    std::vector<BoundedCase> bounded;
    for (int lane = 0; lane < count; ++lane) {
      BoundedCase& each = bounded.emplace_back(BoundedCase{tile_.outcomes[lane], nullptr, {}});
      each.outcome.limit = std::min(cases[lane].limit, each.outcome.limit);
      each.point = lane_of(tile_.points, net.nodes[0].width, lane);
      if (each.outcome.limit > threshold && each.outcome.cut.place >= 0) {
        each.numbers = std::make_shared<const std::vector<float>>(
            lane_of(tile_.cases, int64_t{kCaseFields} * net.places, lane));
      }
    }
    return bounded;
  }

 private:
  void load(const OpenCase& open, int lane) {
    const CaseNetwork& net = *tile_.network;
    float* const numbers = tile_.cases + lane;
    for (size_t at = 0; at < open.parent->size(); ++at) numbers[at * stride_] = (*open.parent)[at];
    const auto at_cut = [&](CaseField field) -> float& {
      return numbers[(int64_t{field} * net.places + open.cut.place) * stride_];
    };
    if (open.cut.place >= net.nodes[net.node_count - 1].first) {
      at_cut(kMultiplier) = 1;
      tile_.is_root = true;
      return;
    }
    at_cut(open.is_above ? kLow : kHigh) = open.cut.at;
    at_cut(kShiftBelow) = at_cut(kShiftAbove) = 0;
    at_cut(kIsCut) = 1;
  }

  std::vector<float> lane_of(const float* tile, int64_t count, int lane) const {
    std::vector<float> numbers(count);
    for (int64_t at = 0; at < count; ++at) numbers[at] = tile[at * stride_ + lane];
    return numbers;
  }

  const Kernels& kernels_;
  const int64_t stride_;
  const std::function<bool()> cancelled_;
  Arrays arrays_;
  CaseTile tile_{};
};

// Each thread takes the next row. When none is left, it helps with the rows of the others.
class Search {
 public:
  Search(const BranchingJob& job, const Kernels& kernels, int threads, Watch& watch)
      : job_(job), kernels_(kernels), watch_(watch), current_(threads) {}

  void work(int thread) {
    try {
      TileWorker worker(job_, kernels_, [this] { return cancelled(); });
      while (const std::shared_ptr<Row> row = next_row(thread)) work_on(*row, worker);
    } catch (...) {
      failed_ = true;  // or the others would wait for its cases
      throw;
    }
  }

 private:
  bool cancelled() {
    const std::chrono::duration<double> spent = Clock::now() - start_;
    return watch_.cancelled() || failed_ || spent.count() >= job_.seconds;
  }

  std::shared_ptr<Row> next_row(int thread) {
    while (!cancelled()) {
      std::unique_lock lock(mutex_);
      if (started_ < job_.rows) {
        const int64_t index = started_++;
        current_[thread] = nullptr;
        lock.unlock();
        auto row = std::make_shared<Row>(job_, index, kernels_.block, current_.size());
        lock.lock();
        ++built_;
        if (row->network.is_finite()) return current_[thread] = row;
        continue;
      }
      for (size_t step = 1; step < current_.size(); ++step) {
        const std::shared_ptr<Row>& row = current_[(thread + step) % current_.size()];
        if (row && !row->frontier.is_over()) return current_[thread] = row;
      }
      if (built_ == job_.rows) break;
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return nullptr;
  }

  void work_on(Row& row, TileWorker& worker) {
    for (;;) {
      const auto cases = row.frontier.take(kernels_.tile_rows, [this] { return cancelled(); });
      if (cases.empty()) break;
      row.frontier.put(worker.bound(row.network.view(), cases, job_.thresholds[row.index]));
    }
    Frontier::Result result;
    if (!row.frontier.finish(result)) return;
    job_.limits[row.index] = result.limit;
    job_.scores[row.index] = result.score;
    job_.cases[row.index] = result.cases;
    for (size_t i = 0; i < result.point.size(); ++i) {
      job_.points[row.index * job_.nodes[0].width + row.network.features()[i]] = result.point[i];
    }
  }

  const BranchingJob& job_;
  const Kernels& kernels_;
  Watch& watch_;
  const Clock::time_point start_ = Clock::now();
  std::atomic<bool> failed_{false};
  std::mutex mutex_;  // for all below
  std::vector<std::shared_ptr<Row>> current_;
  int64_t started_ = 0, built_ = 0;
};

}  // namespace

bool run_branching(const BranchingJob& job, const Kernels& kernels, int threads,
                   const std::function<bool()>& interrupted) {
  const int64_t tile_bytes =
      sizeof(float) * (kCaseFields + kCaseScratchFields) * most_places(job) * kernels.tile_rows;
  threads = static_cast<int>(std::clamp<int64_t>(kMostBytes / tile_bytes, 1, threads));
  Watch watch(interrupted);
  Search search(job, kernels, threads, watch);
  run_on_threads(threads, [&](int thread) { search.work(thread); }, [&] { watch.cancelled(); });
  return !watch.cancelled();
}

}  // namespace advmimo::cpu
