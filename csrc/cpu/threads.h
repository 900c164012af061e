// Threads that live for one call, so that nothing is left to hang after a fork.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu/crew.h"

namespace advmimo::cpu {

constexpr std::chrono::milliseconds kPollInterval{50};

// A thread takes some 50 microseconds to start, so it must be given several times that.
inline int threads_for(double multiply_adds, double parts, int available) {
  const double least = Crew::current() ? 1e6 : 1e7;
  return static_cast<int>(std::clamp<double>(std::min(multiply_adds / least, parts), 1, available));
}

// Lets the calling thread notice Ctrl-C, and every thread hear of it.
class Watch {
 public:
  explicit Watch(const std::function<bool()>& interrupted) : interrupted_(interrupted) {}

  bool cancelled() {
    if (!cancelled_ && std::this_thread::get_id() == caller_ && Clock::now() >= next_poll_) {
      cancelled_ = interrupted_();
      next_poll_ = Clock::now() + kPollInterval;
    }
    return cancelled_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  const std::function<bool()>& interrupted_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_poll_ = Clock::now() + kPollInterval;
  std::atomic<bool> cancelled_{false};
};

// Runs work(0) here and work(1) to work(count - 1) on new threads, calling poll() now and then
// while it waits for them. If the system gives no more threads, their work runs here too.
template <class Work, class Poll>
void run_on_threads(int count, const Work& work, const Poll& poll) {
  if (Crew::current() && count > 1) return Crew::current()->run(count, work, poll);
  std::vector<std::future<void>> others;
  others.reserve(count - 1);
  int started = 1;
  try {
    for (; started < count; ++started)
      others.push_back(std::async(std::launch::async, work, started));
  } catch (const std::system_error&) {
  }
  work(0);
  for (; started < count; ++started) work(started);
  for (std::future<void>& other : others) {
    while (other.wait_for(kPollInterval) == std::future_status::timeout) poll();
    other.get();
  }
}

}  // namespace advmimo::cpu
