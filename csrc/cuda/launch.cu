#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <utility>

#include "cuda/launch.h"
#include "cuda/loop.cuh"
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

int capped(int value, int cap) { return cap > 0 ? std::min(value, cap) : value; }

unsigned blocks_for(int64_t items, int items_a_block) {
  const int64_t blocks = round_up(items, items_a_block) / items_a_block;
  if (blocks > INT32_MAX) throw std::length_error("too many rows for one launch");
  return static_cast<unsigned>(blocks);
}

using LoopKernel = void (*)(Launch);

template <size_t... kIndex>
LoopKernel loop_kernel_for(int shape, std::index_sequence<kIndex...>) {
  const LoopKernel kernels[] = {
      loop_kernel<kShapes[kIndex].tile_rows, kShapes[kIndex].thread_rows>...};
  return kernels[shape];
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
  void* arguments[] = {&job, &row_threads};
  check(cudaLaunchKernel(step_kernel<Number>, dim3(blocks_for(job.rows, kThreads / row_threads)),
                         dim3(kThreads), arguments, kThreads / kWarp * sizeof(Number),
                         static_cast<cudaStream_t>(target.stream)),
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

Status run_loop(const LoopJob& job, const Target& target) {
  check(cudaSetDevice(target.device), "to select the device");
  const int most_shared = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, target.device);
  const int multiprocessors = attribute(cudaDevAttrMultiProcessorCount, target.device);
  auto launches = plan(job, {capped(most_shared, target.caps.shared_bytes),
                             capped(multiprocessors, target.caps.multiprocessors)});
  if (!launches) return Status::kDoesNotFit;
  if (job.search.rows == 0) return Status::kDone;
  for (auto& [launch, shape] : *launches) {
    const LoopKernel kernel =
        loop_kernel_for(shape, std::make_index_sequence<std::size(kShapes)>{});
    // Always the device's most, so that two threads cannot undo each other's setting.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared),
          "to reserve shared memory");
    const dim3 grid(blocks_for(job.search.rows, kShapes[shape].tile_rows), launch.group_count);
    void* arguments[] = {&launch};
    check(cudaLaunchKernel(kernel, grid, dim3(kThreads), arguments,
                           launch.layout.floats * sizeof(float),
                           static_cast<cudaStream_t>(target.stream)),
          "to launch the whole-loop kernel");
  }
  return Status::kDone;
}

void run_step(const StepJob<float>& job, const Target& target) { launch_step(job, target); }
void run_step(const StepJob<double>& job, const Target& target) { launch_step(job, target); }

}  // namespace advmimo::cuda
