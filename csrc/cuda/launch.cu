#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <utility>

#include "cuda/launch.h"
#include "cuda/loop.cuh"
#include "cuda/packing.cuh"
#include "cuda/step.cuh"

namespace advmimo::cuda {
namespace {

void check(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // so that a later call is not blamed
  throw std::runtime_error(std::string("CUDA failed ") + what + ": " + cudaGetErrorString(error));
}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "to describe the device");
  return value;
}

unsigned blocks_for(int64_t items, int items_a_block) {
  const int64_t blocks = round_up(items, items_a_block) / items_a_block;
  if (blocks > INT32_MAX) throw std::length_error("too many rows for one launch");
  return static_cast<unsigned>(blocks);
}

cudaStream_t stream_of(const Target& target) { return static_cast<cudaStream_t>(target.stream); }

cudaLaunchConfig_t configuration(dim3 grid, int threads, size_t shared_bytes,
                                 const Target& target) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream_of(target);
  return config;
}

using LoopKernel = void (*)(Launch);

template <size_t... kIndex>
LoopKernel loop_kernel_for(const Tiling& tiling, std::index_sequence<kIndex...>) {
  const LoopKernel kernels[] = {loop_kernel<kTileRows[kIndex]>...};
  const int* found = std::find(std::begin(kTileRows), std::end(kTileRows), tiling.rows);
  if (found == std::end(kTileRows) || tiling.warps * kWarp > kThreads) {
    throw std::invalid_argument("the kernel has no such tiling");
  }
  return kernels[found - kTileRows];
}

// Gives each launch its memory, all in one allocation. Returns a further word, for a flag.
int* allocate(std::vector<PlannedLaunch>& launches, const Target& target) {
  int64_t packed = 0, scratch = 0;
  for (const PlannedLaunch& planned : launches) {
    packed += planned.packed_floats;
    scratch = std::max(scratch, int64_t{planned.blocks} * planned.launch.layout.scratch_floats);
  }
  float* const memory = target.allocate(scratch + packed + 1);
  float* next = memory + scratch;
  for (PlannedLaunch& planned : launches) {
    planned.launch.scratch = memory;
    planned.launch.packed = std::exchange(next, next + planned.packed_floats);
  }
  return reinterpret_cast<int*>(next);
}

void launch_packing(const PlannedLaunch& planned, int* not_finite, const Target& target) {
  const Launch& launch = planned.launch;
  const int64_t floats = planned.packed_floats + launch.search.rows * launch.search.width;
  const unsigned blocks = std::min<unsigned>(
      blocks_for(floats, 8 * kThreads * launch.network_count), 4 * target.limits.multiprocessors);
  const auto config = configuration(dim3(blocks, launch.network_count), kThreads, 0, target);
  check(cudaLaunchKernelEx(&config, pack_kernel, launch, not_finite), "to pack the weights");
}

// False while a graph is being captured, when the host may not wait.
bool is_set(const int* flag, const Target& target) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream_of(target), &capture), "to describe the stream");
  if (capture != cudaStreamCaptureStatusNone) return false;
  int value = 0;
  check(cudaMemcpyAsync(&value, flag, sizeof value, cudaMemcpyDeviceToHost, stream_of(target)),
        "to read the check for NaN");
  check(cudaStreamSynchronize(stream_of(target)), "to wait for the check for NaN");
  return value != 0;
}

void launch_loop(const PlannedLaunch& planned, const Target& target) {
  const LoopKernel kernel =
      loop_kernel_for(planned.tiling, std::make_index_sequence<std::size(kTileRows)>{});
  // Always the device's most, so that two threads cannot undo each other's setting.
  const int most_shared = limits_of(target.device).shared_bytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared),
        "to reserve shared memory");
  const auto config = configuration(dim3(planned.blocks), planned.tiling.warps * kWarp,
                                    planned.launch.layout.shared_floats * sizeof(float), target);
  check(cudaLaunchKernelEx(&config, kernel, planned.launch), "to launch the whole-loop kernel");
}

template <class Number>
void launch_step(StepJob<Number> job, const Target& target) {
  if (job.rows == 0) return;
  check(cudaSetDevice(target.device), "to select the device");
  // Enough threads for a row that each takes about one pack; a whole block if a warp is too few.
  const int64_t packs = job.gradient ? job.width * sizeof(Number) / 16 : 1;
  int row_threads = 1;
  while (row_threads < packs && row_threads < kWarp) row_threads *= 2;
  if (packs >= kThreads / 2) row_threads = kThreads;
  const auto config = configuration(dim3(blocks_for(job.rows, kThreads / row_threads)), kThreads,
                                    kThreads / kWarp * sizeof(Number), target);
  check(cudaLaunchKernelEx(&config, step_kernel<Number>, job, row_threads),
        "to launch the step kernel");
}

}  // namespace

std::string probe(int device) {
  try {
    check(cudaSetDevice(device), "to select the device");
    if (attribute(cudaDevAttrComputeCapabilityMajor, device) < 8) {
      return "the kernels need compute capability 8.0 or later";
    }
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, step_kernel<float>), "to load the kernels");
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

Limits limits_of(int device) {
  return {attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          attribute(cudaDevAttrMultiProcessorCount, device)};
}

Status run_loop(const LoopJob& job, const Target& target) {
  check(cudaSetDevice(target.device), "to select the device");
  auto launches = plan(job, target.limits, target.tiling);
  if (!launches) return Status::kDoesNotFit;
  int* const not_finite = allocate(*launches, target);
  check(cudaMemsetAsync(not_finite, 0, sizeof(int), stream_of(target)), "to clear a flag");
  for (const PlannedLaunch& planned : *launches) launch_packing(planned, not_finite, target);
  if (is_set(not_finite, target)) return Status::kNotFinite;
  if (job.search.rows == 0) return Status::kDone;
  for (const PlannedLaunch& planned : *launches) launch_loop(planned, target);
  return Status::kDone;
}

void run_step(const StepJob<float>& job, const Target& target) { launch_step(job, target); }
void run_step(const StepJob<double>& job, const Target& target) { launch_step(job, target); }

}  // namespace advmimo::cuda
