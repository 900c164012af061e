// What the threads of a block share: memory, wide accesses, and sums across a warp.
#pragma once

#include <cuda_runtime.h>

#include "common/math.h"

namespace advmimo::cuda {

#ifdef __CUDACC__
ADVMIMO_INLINE void* shared_memory() {
  extern __shared__ float4 dynamic_shared[];
  return dynamic_shared;
}
#else
using ::emulation::shared_memory;
#endif

// Numbers that move in one access, of up to 16 bytes.
template <class Number, int kCount>
struct alignas(sizeof(Number) * kCount) Pack {
  Number at[kCount];
};

template <int kCount, class Number>
ADVMIMO_INLINE Pack<Number, kCount> load(const Number* source) {
  return *reinterpret_cast<const Pack<Number, kCount>*>(source);
}

template <int kCount, class Number>
ADVMIMO_INLINE void store(Number* destination, const Pack<Number, kCount>& pack) {
  *reinterpret_cast<Pack<Number, kCount>*>(destination) = pack;
}

// Four read-only numbers of device memory, asked for here and now. The compiler would move a plain
// load down to its first use, where the thread has to wait for it.
ADVMIMO_INLINE Pack<float, 4> load_early(const float* source) {
#ifdef __CUDACC__
  Pack<float, 4> pack;
  asm volatile("ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(pack.at[0]), "=f"(pack.at[1]), "=f"(pack.at[2]), "=f"(pack.at[3])
               : "l"(source));
  return pack;
#else
  return load<4>(source);
#endif
}

// threadIdx.x, read here and now. The compiler would work out the addresses that follow from a
// plain one before the attack's loop, and keep them in registers that the products need.
ADVMIMO_INLINE unsigned thread_here() {
#ifdef __CUDACC__
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
#else
  return threadIdx.x;
#endif
}

ADVMIMO_INLINE bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
}

// `size` neighbouring threads of a warp; see `Alone`. The whole warp must reach each reduction.
struct WarpTeam {
  int first, size;

  template <class Number>
  ADVMIMO_INLINE Number sum(Number own) const {
    for (int gap = 1; gap < size; gap *= 2) own += __shfl_xor_sync(~0u, own, gap);
    return own;
  }

  // NaN for all, if any has it.
  ADVMIMO_INLINE float max(float own) const {
    for (int gap = 1; gap < size; gap *= 2) {
      const float other = __shfl_xor_sync(~0u, own, gap);
      own = other == other ? at_least(own, other) : other;
    }
    return own;
  }
};

// Adds the number of threads for which `counts` holds. Every thread of the block must call it.
ADVMIMO_INLINE void count_into(int64_t* total, bool counts) {
  const int count = __syncthreads_count(counts);
  if (threadIdx.x == 0 && count > 0) {
    atomicAdd(reinterpret_cast<unsigned long long*>(total), static_cast<unsigned long long>(count));
  }
}

}  // namespace advmimo::cuda
