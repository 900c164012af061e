// Runs a CUDA grid on the host, for tests. It needs GCC and AddressSanitizer.
//
// Each thread of a block is a fiber that runs until it must wait for others, so one thread gets as
// far ahead as the barriers allow. Which goes first is the `order`; a kernel with all the barriers
// it needs gives the same result in each. Shared memory is a fresh allocation full of NaN.
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cuda_runtime.h"

namespace emulation {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 * 1024, kDefaultSharedBytes = 48 * 1024;

enum class Order { kAscending, kDescending, kShuffled };
enum class State { kReady, kAtBarrier, kAtShuffle, kFinished };

struct Context {
  void* registers[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack;
  State state;
  bool vote;
  int line, gap;
  uint64_t offered, received;
};

struct Machine {
  std::mutex busy;
  Order order = Order::kAscending;
  std::string skipped_file;
  int skipped_line = 0;
  std::map<const void*, size_t> allowed_shared;
  std::set<const void*> kernels_run;
  Context scheduler;
  Fiber fibers[kMaxThreads];
  const std::function<void()>* body = nullptr;
  void* shared = nullptr;
  int votes = 0;
} machine;

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "CUDA emulation: %s\n", message);
  std::abort();
}

Fiber& current() { return machine.fibers[threadIdx.x]; }

// swapcontext would make two system calls for each of many millions of switches.
#define UNCHECKED __attribute__((noinline, no_sanitize("address", "undefined")))
UNCHECKED void jump(Context& to) { __builtin_longjmp(to.registers, 1); }

UNCHECKED void switch_to(Context& from, Context& to, const ucontext_t* first_entry = nullptr) {
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (!__builtin_setjmp(from.registers)) {
    if (first_entry) setcontext(first_entry);
    jump(to);
  }
  const bool from_scheduler = &from != &machine.scheduler;
  __sanitizer_finish_switch_fiber(fake_stack, from_scheduler ? &machine.scheduler.stack : nullptr,
                                  from_scheduler ? &machine.scheduler.stack_bytes : nullptr);
}

void wait_as(State state) {
  current().state = state;
  switch_to(current().context, machine.scheduler);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &machine.scheduler.stack,
                                  &machine.scheduler.stack_bytes);
  for (;;) {
    (*machine.body)();
    wait_as(State::kFinished);
  }
}

void resume(int thread) {
  threadIdx = dim3(thread, 0);
  Fiber& fiber = current();
  if (fiber.stack) return switch_to(machine.scheduler, fiber.context);
  fiber.stack.reset(new char[kStackBytes]);
  fiber.context.stack = fiber.stack.get();
  fiber.context.stack_bytes = kStackBytes;
  ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&entry, fiber_main, 0);
  switch_to(machine.scheduler, fiber.context, &entry);
}

bool all_in(State state, const Fiber* first, int count) {
  return std::all_of(first, first + count, [&](const Fiber& f) { return f.state == state; });
}

// Lets a warp go on if all of it has come to the shuffle.
bool complete_shuffle(int thread) {
  Fiber* warp = machine.fibers + thread / kWarp * kWarp;
  if (!all_in(State::kAtShuffle, warp, kWarp)) return false;
  for (int lane = 0; lane < kWarp; ++lane) {
    warp[lane].received = warp[lane ^ warp[lane].gap].offered;
    warp[lane].state = State::kReady;
  }
  return true;
}

void run_block(int threads, std::mt19937& random) {
  Fiber* fibers = machine.fibers;
  std::vector<int> order(threads);
  std::iota(order.begin(), order.end(), 0);
  if (machine.order == Order::kDescending) std::reverse(order.begin(), order.end());
  do {
    if (machine.order == Order::kShuffled) std::shuffle(order.begin(), order.end(), random);
    for (int t = 0; t < threads; ++t) fibers[t].state = State::kReady;
    for (int next = 0; next < threads; ++next) {
      if (fibers[order[next]].state != State::kReady) continue;
      resume(order[next]);
      if (current().state == State::kAtShuffle && complete_shuffle(order[next])) next = -1;
    }
    if (all_in(State::kFinished, fibers, threads)) return;
    machine.votes = std::count_if(fibers, fibers + threads, [](Fiber& f) { return f.vote; });
  } while (std::all_of(fibers, fibers + threads, [&](const Fiber& f) {
    return f.state == State::kAtBarrier && f.line == fibers[0].line;
  }));
  fail("the threads of a block wait in different places");
}

}  // namespace

void* shared_memory() { return machine.shared; }

int barrier(bool vote, const char* file, int line) {
  if (line == machine.skipped_line && std::strstr(file, machine.skipped_file.c_str())) return 1;
  current().vote = vote;
  current().line = line;
  wait_as(State::kAtBarrier);
  return machine.votes;
}

uint64_t exchange(uint64_t bits, int gap) {
  current().offered = bits;
  current().gap = gap;
  wait_as(State::kAtShuffle);
  return current().received;
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  const std::lock_guard<std::mutex> lock(machine.busy);
  machine.allowed_shared[kernel] = bytes;
  return bytes <= cudaDevAttrMaxSharedMemoryPerBlockOptin ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                   const std::function<void()>& body) {
  const std::lock_guard<std::mutex> lock(machine.busy);
  const bool fits = shared_bytes <= std::max(machine.allowed_shared[kernel], kDefaultSharedBytes);
  if (!fits || !grid.x || !grid.y || grid.y > 65535 || block.x > kMaxThreads || block.x % kWarp) {
    return cudaErrorInvalidValue;
  }
  machine.kernels_run.insert(kernel);
  machine.body = &body;
  gridDim = grid;
  blockDim = block;
  std::mt19937 random(0);
  for (unsigned index = 0; index < grid.x * grid.y; ++index) {
    const unsigned at = machine.order == Order::kAscending ? index : grid.x * grid.y - 1 - index;
    blockIdx = dim3(at % grid.x, at / grid.x);
    std::vector<unsigned char> shared(shared_bytes, 0xff);
    machine.shared = shared.data();
    run_block(block.x, random);
  }
  return cudaSuccess;
}

}  // namespace emulation

// The tests' controls, called through ctypes.
#pragma GCC visibility push(default)
extern "C" {

void emulation_set_order(int order) {
  emulation::machine.order = static_cast<emulation::Order>(order);
}

// Makes the barrier on one line do nothing; line 0 restores it.
void emulation_skip_barrier(const char* file, int line) {
  emulation::machine.skipped_file = file;
  emulation::machine.skipped_line = line;
}

// How many different kernels ran since the last call.
int emulation_kernels_run() { return std::exchange(emulation::machine.kernels_run, {}).size(); }
}
#pragma GCC visibility pop
