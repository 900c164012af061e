// Threads that live for one call, so that nothing is left to hang after a fork.
#pragma once

#include <chrono>
#include <future>
#include <system_error>
#include <vector>

namespace advmimo::cpu {

constexpr std::chrono::milliseconds kPollInterval{50};

// Runs work(0) here and work(1) to work(count - 1) on new threads, calling poll() now and then
// while it waits for them. If the system gives no more threads, their work runs here too.
template <class Work, class Poll>
void run_on_threads(int count, const Work& work, const Poll& poll) {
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
