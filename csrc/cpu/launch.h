// Running a job on this machine's cores.
#pragma once

#include <functional>

#include "cpu/kernels.h"

namespace advmimo::cpu {

// `interrupted` is called on the calling thread only, about 20 times a second.
Status run_loop(const LoopJob& job, const Kernels& kernels, int threads,
                const std::function<bool()>& interrupted);

void run_step(const StepJob<float>& job, const Kernels& kernels, int threads);
void run_step(const StepJob<double>& job, const Kernels& kernels, int threads);

}  // namespace advmimo::cpu
