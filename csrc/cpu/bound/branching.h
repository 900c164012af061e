// The search that cuts neurons and features, row by row and on several threads.
#pragma once

#include <functional>

#include "cpu/bound/branching_job.h"
#include "cpu/kernels.h"

namespace advmimo::cpu {

// False if `interrupted`, which only the calling thread asks, said so.
bool run_branching(const BranchingJob& job, const Kernels& kernels, int threads,
                   const std::function<bool()>& interrupted);

}  // namespace advmimo::cpu
