// Running a job on this machine's cores.
#pragma once

#include <functional>
#include <vector>

#include "cpu/graph/packed_program.h"
#include "cpu/kernels.h"

namespace advmimo::cpu {

// One for each network, in place of the job's dense layers; or none.
using Programs = std::vector<const PackedProgram*>;

// `interrupted` is called on the calling thread only, about 20 times a second.
Status run_loop(const LoopJob& job, const Programs& programs, const Kernels& kernels, int threads,
                const std::function<bool()>& interrupted);

void run_step(const StepJob<float>& job, const Kernels& kernels, int threads);
void run_step(const StepJob<double>& job, const Kernels& kernels, int threads);

}  // namespace advmimo::cpu
