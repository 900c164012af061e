// Rows take turns, so that those that are easy finish whatever the others need. In a turn, a thread
// takes the row's case with the highest limit and goes down from it depth first, each case starting
// from its parent's intervals. What is still open then goes back, without them, which keeps it
// small.
#include "cpu/bound/input_search.h"

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <stdexcept>

#include "cpu/bound/input_case.h"

namespace advmimo::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// A turn is this share of the cases that the row has had, so the first ones go by the limit alone.
constexpr int64_t kTurnShare = 8, kLongestTurn = 256;
// A row with a case that cannot be cut cannot be proven. It gets a few more chances to be broken.
constexpr int64_t kMostStuck = 64;
constexpr int64_t kMostBytes = int64_t{1} << 29;  // of open cases, in all rows

struct Row : SearchedRow {
  std::vector<InputCase> open;  // a heap
  Tally tally;
  bool is_waiting = true;

  bool wants_turn() const { return !open.empty() && !tally.is_broken && tally.stuck < kMostStuck; }
};

class InputSearch {
 public:
  InputSearch(const PackedNetwork& packed, const InputSearchJob& job, Watch& watch)
      : packed_(packed), job_(job), watch_(watch), rows_(job.regions.rows) {
    for (int64_t index = 0; index < job.regions.rows; ++index) begin(index);
    const int64_t numbers = 2 * most_symbols_ + (job.goal.needs_all ? 0 : job.goal.functions);
    most_open_ = kMostBytes / (2 * sizeof(InputCase) + numbers * sizeof(double));
  }

  void work() {
    CaseWorker worker(packed_, job_.regions, job_.goal, most_symbols_, watch_);
    Dive dive;
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!is_over()) {
      lock.lock();
      if (waiting_.empty() && !busy_) return;
      if (waiting_.empty()) {
        is_wanted_ = true;
        changed_.wait_for(lock, kPollInterval);
      } else {
        take_turn(worker, dive, lock);
      }
      lock.unlock();
    }
  }

  void write_results() const {
    for (const Row& row : rows_) {
      const double open = row.open.empty() ? -INFINITY : row.open.front().limit;
      job_.limits[row.index] = std::min(job_.limits[row.index], std::max(row.tally.limit, open));
      job_.cases[row.index] = row.tally.cases;
      for (size_t k = 0; k < row.tally.point.size(); ++k) {
        job_.points[row.index * packed_.network.inputs + row.moving[k]] = row.tally.point[k];
      }
    }
  }

 private:
  // A stack of cases, each with its parent's intervals. Its places are kept, to save allocations.
  struct Dive {
    std::deque<InputCase> cases{1};
    std::vector<float*> intervals;
    Arrays arrays;
    size_t depth = 0;
  };

  void begin(int64_t index) {
    Row& row = rows_[index];
    const int inputs = packed_.network.inputs, functions = job_.goal.functions;
    row.index = index, row.threshold = job_.thresholds[index];
    row.moving = job_.regions.moving(index, inputs);
    if (row.moving.size() > kMostSymbols) throw std::invalid_argument("too many features move");
    most_symbols_ = std::max(most_symbols_, static_cast<int>(row.moving.size()));
    InputCase& whole = row.open.emplace_back();
    for (const int at : row.moving) {
      const double centre = job_.regions.centre[index * inputs + at];
      const double radius = job_.regions.radius[index * inputs + at];
      whole.low.push_back(std::nextafter(centre - radius, -INFINITY));
      whole.high.push_back(std::nextafter(centre + radius, INFINITY));
    }
    if (!job_.goal.needs_all) whole.mixture.assign(functions, 1.0 / functions);
    whole.limit = job_.limits[index];
    waiting_.push_back(&row);
    ++open_;
  }

  bool is_over() {
    const std::chrono::duration<double> spent = Clock::now() - start_;
    return watch_.cancelled() || has_failed_ || spent.count() >= job_.seconds;
  }

  void take_turn(CaseWorker& worker, Dive& dive, std::unique_lock<std::mutex>& lock) {
    Row& row = *waiting_.front();
    waiting_.pop_front();
    row.is_waiting = false;
    if (!row.wants_turn()) return;
    std::pop_heap(row.open.begin(), row.open.end());
    dive.cases[0] = std::move(row.open.back());
    row.open.pop_back();
    queue(row);
    // With no memory left, a turn goes on to the end, which leaves no more open than it took.
    const int64_t length =
        open_ > most_open_ ? INT64_MAX : std::min(kLongestTurn, 1 + row.tally.cases / kTurnShare);
    ++busy_;
    lock.unlock();
    Tally tally;
    try {
      descend(worker, row, length, dive, tally);
      lock.lock();
      for (size_t at = 0; at < dive.depth; ++at) {
        row.open.push_back(dive.cases[at]);
        std::push_heap(row.open.begin(), row.open.end());
      }
      row.tally.add(tally);
    } catch (...) {
      has_failed_ = true;
      throw;
    }
    --busy_, open_ += static_cast<int64_t>(dive.depth) - 1;
    queue(row);
    if (is_wanted_.exchange(false)) changed_.notify_all();
  }

  void queue(Row& row) {
    if (row.is_waiting || !row.wants_turn()) return;
    row.is_waiting = true;
    waiting_.push_back(&row);
  }

  void descend(CaseWorker& worker, const SearchedRow& row, int64_t length, Dive& dive,
               Tally& tally) {
    dive.depth = 1;
    do {
      while (dive.intervals.size() <= dive.depth) {
        dive.intervals.push_back(dive.arrays.make<float>(2 * packed_.network.neurons));
        dive.cases.emplace_back();
      }
      const size_t top = dive.depth - 1;
      const float* const known = tally.cases ? dive.intervals[top] : nullptr;
      if (worker.examine(row, dive.cases[top], dive.cases[top + 1], known, tally)) {
        std::swap(dive.cases[top], dive.cases[top + 1]);
        worker.copy_intervals(dive.intervals[top]);
        worker.copy_intervals(dive.intervals[top + 1]);
        ++dive.depth;
      } else {
        --dive.depth;
      }
    } while (dive.depth && tally.cases < length && !tally.is_broken && !tally.stuck &&
             !is_wanted_ && !is_over());
  }

  const PackedNetwork& packed_;
  const InputSearchJob& job_;
  Watch& watch_;
  const Clock::time_point start_ = Clock::now();
  int most_symbols_ = 0;
  int64_t most_open_ = 0;
  std::atomic<bool> is_wanted_{false};  // a thread has nothing to do
  std::atomic<bool> has_failed_{false};

  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::vector<Row> rows_;
  std::deque<Row*> waiting_;
  int64_t busy_ = 0, open_ = 0;
};

}  // namespace

bool search_inputs(const PackedNetwork& packed, const InputSearchJob& job, int threads,
                   const std::function<bool()>& interrupted) {
  Watch watch(interrupted);
  InputSearch search(packed, job, watch);
  run_on_threads(threads, [&](int) { search.work(); }, [&] { watch.cancelled(); });
  search.write_results();
  return !watch.cancelled();
}

}  // namespace advmimo::cpu
