// Threads that stay through one attack, for launches too short to start threads of their own.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace advmimo::cpu {

// From `enter` to `leave`, the launches of that thread use it.
class Crew {
 public:
  // OpenMP's GOMP_parallel: calls a function on each thread of the caller's team.
  using Team = void (*)(void (*function)(void*), void* argument, unsigned threads, unsigned flags);

  // With a team, it borrows those threads and starts none.
  explicit Crew(Team team = nullptr) : team_(team) {}
  ~Crew() { dismiss(); }

  static Crew*& current() {
    thread_local Crew* crew = nullptr;
    return crew;
  }

  void enter() { outer_ = std::exchange(current(), this); }

  void leave() {
    current() = outer_;
    dismiss();
  }

  // The caller takes any part that no other has, so it never waits for a thread to wake. If any
  // parts throw, it throws the first of their exceptions once all have ended.
  template <class Poll>
  void run(int count, const std::function<void(int)>& work, const Poll& poll) {
    if (!team_) hire(count - 1);
    work_ = &work;
    unfinished_ = count - 1;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      unclaimed_ = count - 1;
    }
    wake_.notify_all();
    const std::thread::id caller = std::this_thread::get_id();
    auto take_parts = [&] {
      const bool leads = std::this_thread::get_id() == caller;
      if (leads) work_on(0);
      while (work_on_a_part()) {
      }
      for (; leads && unfinished_ > 0; std::this_thread::yield()) poll();
    };
    if (team_) {
      // The whole team, since a smaller one would end the other threads.
      team_([](void* body) { (*static_cast<decltype(take_parts)*>(body))(); }, &take_parts, 0, 0);
    } else {
      take_parts();
    }
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Longer than most objectives take between two launches.
  static constexpr std::chrono::milliseconds kStaysAwake{2};

  void hire(size_t count) {
    try {
      while (threads_.size() < count) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {
    }
  }

  // An exception that left a thread, or OpenMP's call, would end the process.
  void work_on(int part) {
    try {
      (*work_)(part);
    } catch (const std::exception&) {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
  }

  bool work_on_a_part() {
    int part = unclaimed_;
    while (part > 0 && !unclaimed_.compare_exchange_weak(part, part - 1)) {
    }
    if (part == 0) return false;
    work_on(part);
    --unfinished_;
    return true;
  }

  void serve() {
    for (Clock::time_point idle_since = Clock::now(); !dismissed_; std::this_thread::yield()) {
      if (work_on_a_part()) {
        idle_since = Clock::now();
      } else if (Clock::now() - idle_since > kStaysAwake) {
        std::unique_lock<std::mutex> lock(mutex_);
        wake_.wait(lock, [this] { return dismissed_ || unclaimed_ > 0; });
        idle_since = Clock::now();
      }
    }
  }

  void dismiss() {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      dismissed_ = true;
    }
    wake_.notify_all();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
  }

  const Team team_;
  Crew* outer_ = nullptr;
  std::vector<std::thread> threads_;
  const std::function<void(int)>* work_ = nullptr;
  std::atomic<int> unclaimed_{0}, unfinished_{0};
  std::atomic<bool> dismissed_{false};
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace advmimo::cpu
