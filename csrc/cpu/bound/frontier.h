// One row's open cases, which any number of threads take from and add to.
#pragma once

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "cpu/bound/cases.h"

namespace advmimo::cpu {

// Its parent, on one side of a cut. The two sides share the parent's numbers.
struct OpenCase {
  float limit;
  std::shared_ptr<const std::vector<float>> parent;
  Cut cut;
  bool is_above;
  bool features_matter;

  bool operator<(const OpenCase& other) const { return limit < other.limit; }
};

// A case after its bound. It has numbers only if it is to be cut.
struct BoundedCase {
  CaseOutcome outcome;
  std::shared_ptr<const std::vector<float>> numbers;
  std::vector<float> point;
};

class Frontier {
 public:
  struct Result {
    float limit = -INFINITY, score = -INFINITY;
    std::vector<float> point;
    int64_t cases = 0;
  };

  Frontier(std::vector<OpenCase> roots, double threshold, int64_t most_open)
      : open_(std::move(roots)), threshold_(threshold), most_open_(most_open + open_.size()) {}

  // The cases with the highest limits; none once the row is over. It waits while others may add.
  template <class Cancelled>
  std::vector<OpenCase> take(size_t most, const Cancelled& cancelled) {
    for (;;) {
      const bool is_cancelled = cancelled();
      std::unique_lock lock(mutex_);
      is_over_ |= is_cancelled || (open_.empty() && !out_);
      if (is_over_) return {};
      if (open_.empty()) {
        changed_.wait_for(lock, std::chrono::milliseconds(10));
        continue;
      }
      std::vector<OpenCase> taken;
      for (; taken.size() < most && !open_.empty(); open_.pop_back()) {
        std::pop_heap(open_.begin(), open_.end());
        taken.push_back(std::move(open_.back()));
      }
      ++out_;
      return taken;
    }
  }

  // Hands back what `take` gave.
  void put(std::vector<BoundedCase> cases) {
    const std::lock_guard lock(mutex_);
    for (BoundedCase& each : cases) {
      const auto [limit, cut, score, features_matter] = each.outcome;
      if (score > result_.score) result_.score = score, result_.point = std::move(each.point);
      if (!each.numbers) {
        result_.limit = std::max(result_.limit, limit);
        continue;
      }
      for (const bool is_above : {false, true}) {
        open_.push_back({limit, each.numbers, cut, is_above, features_matter});
        std::push_heap(open_.begin(), open_.end());
      }
    }
    result_.cases += static_cast<int64_t>(cases.size());
    // No proof can come after a point, or a case that cannot be cut, has passed the threshold.
    is_over_ |= std::max(result_.score, result_.limit) > threshold_ || open_.size() > most_open_ ||
                result_.cases > kCasesPerOpenCase * static_cast<int64_t>(most_open_);
    --out_;
    changed_.notify_all();
  }

  // Once `take` has given none. While cases are still out there is no limit; their taker has it.
  bool finish(Result& result) {
    const std::lock_guard lock(mutex_);
    if (out_ || is_finished_) return false;
    if (!open_.empty()) result_.limit = std::max(result_.limit, open_.front().limit);
    open_ = {};
    result = std::move(result_);
    return is_finished_ = true;
  }

  bool is_over() {
    const std::lock_guard lock(mutex_);
    return is_over_;
  }

 private:
  // A narrow search must end too, or it would keep the other rows waiting.
  static constexpr int64_t kCasesPerOpenCase = 16;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<OpenCase> open_;  // a heap
  const double threshold_;
  const size_t most_open_;
  int out_ = 0;
  bool is_over_ = false, is_finished_ = false;
  Result result_;
};

}  // namespace advmimo::cpu
