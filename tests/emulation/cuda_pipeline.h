// Stands in for CUDA's header. A copy lands only when it is waited for, and until then its
// destination holds NaN, so that reading too early or refilling too early both show.
#pragma once

#include "cuda_runtime.h"

inline void __pipeline_memcpy_async(void* destination, const void* source, size_t bytes) {
  emulation::start_copy(destination, source, bytes);
}
inline void __pipeline_commit() { emulation::commit_copies(); }
inline void __pipeline_wait_prior(int pending) { emulation::finish_copies(pending); }
