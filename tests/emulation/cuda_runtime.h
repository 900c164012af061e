// Stands in for CUDA's header, with as much of it as the kernels use. See emulation.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor = 9,
  cudaDevAttrMultiProcessorCount = 132,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 227 * 1024,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {};
using cudaStream_t = void*;

namespace emulation {

void* shared_memory();
// Returns how many threads voted yes.
int barrier(bool vote, const char* file, int line);
uint64_t exchange(uint64_t bits, int gap);
void start_copy(void* destination, const void* source, size_t bytes);
void commit_copies();
void finish_copies(int pending);
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                   const std::function<void()>& body);

template <class... Argument, size_t... kIndex>
void call(void (*kernel)(Argument...), void** arguments, std::index_sequence<kIndex...>) {
  kernel(*static_cast<Argument*>(arguments[kIndex])...);
}

}  // namespace emulation

#define __syncthreads() static_cast<void>(emulation::barrier(false, __FILE__, __LINE__))
#define __syncthreads_count(vote) emulation::barrier(vote, __FILE__, __LINE__)
#define __syncthreads_or(vote) (emulation::barrier(vote, __FILE__, __LINE__) > 0)

template <class Number>
Number __shfl_xor_sync(unsigned, Number value, int gap) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulation::exchange(bits, gap);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline void atomicAdd(unsigned long long* total, unsigned long long more) { *total += more; }

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaSetDevice(int device) {
  return device ? cudaErrorInvalidValue : cudaSuccess;
}

// The device is an H100: each attribute's number is its value.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulation::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  return emulation::launch(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes, [&] {
    emulation::call(kernel, arguments, std::index_sequence_for<Argument...>{});
  });
}
