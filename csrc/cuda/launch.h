// Running a job on a GPU. A CUDA graph can capture these calls.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "common/job.h"

namespace advmimo::cuda {

struct Limits {
  int shared_bytes;  // for one block
  int multiprocessors;
};

// How blocks share out the whole-loop kernel's work. No choice of it changes a result's bits.
struct Tiling {
  int rows, warps;  // of a block
  // What is not in shared memory lies in the block's scratch in device memory.
  bool slopes_on_chip, iterate_on_chip;
};

struct Target {
  int device;
  void* stream;
  Limits limits;                 // what to plan for: the device's, or less
  std::optional<Tiling> tiling;  // in place of the plan's own choice
  // Device memory for that many floats, which stays the job's until the stream has run it.
  std::function<float*(int64_t)> allocate;
};

// Why the kernels cannot run on a device; empty if they can.
std::string probe(int device);

Limits limits_of(int device);

// Waits for the check that x and the weights are finite, unless a graph is being captured, and
// never for the attack.
Status run_loop(const LoopJob& job, const Target& target);

void run_step(const StepJob<float>& job, const Target& target);
void run_step(const StepJob<double>& job, const Target& target);

}  // namespace advmimo::cuda
