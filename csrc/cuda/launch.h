// Running a job on a GPU. These only enqueue work, so a CUDA graph can capture them.
#pragma once

#include <string>

#include "common/job.h"

namespace advmimo::cuda {

struct Limits {
  int shared_bytes;  // for one block
  int multiprocessors;
};

struct Target {
  int device;
  void* stream;
  Limits caps;  // plan for no more than this, where it is not 0
};

// Why the kernels cannot run on a device; empty if they can.
std::string probe(int device);

// Does nothing, and says so, if a group does not fit on chip. The weights are not checked.
Status run_loop(const LoopJob& job, const Target& target);

void run_step(const StepJob<float>& job, const Target& target);
void run_step(const StepJob<double>& job, const Target& target);

}  // namespace advmimo::cuda
