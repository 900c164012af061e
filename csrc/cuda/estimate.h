// How long a step of an attack should take, on the whole-loop kernel and on torch's own kernels.
#pragma once

#include "cuda/plan.h"

namespace advmimo::cuda {

// Whether some group's weights are too many to stay in a multiprocessor's L1 cache.
bool streams_weights(const Launch& launch, const Limits& limits);

// For `tiles` in all, of which a multiprocessor holds `resident` at a time.
double loop_step_seconds(const Launch& launch, const Tiling& tiling, int64_t tiles, int resident,
                         const Limits& limits);

// Eager autograd on cuBLAS, a group at a time, and then the step kernel.
double cublas_step_seconds(const LoopJob& job, const Limits& limits, bool tf32);

}  // namespace advmimo::cuda
