// Before the attack: the weights in the order in which warps read them, and the check for NaN.
#pragma once

#include "cuda/block.cuh"
#include "cuda/plan.h"

namespace advmimo::cuda {

ADVMIMO_INLINE void report_unless_finite(float value, int* not_finite) {
  if (value - value != 0.0f) atomicOr(not_finite, 1);
}

// The number at `index` of a layer's packed weights.
ADVMIMO_INLINE float packed_weight(const Layer& layer, int index) {
  const bool forward = index < forward_floats(layer);
  const int line = (forward ? index : index - static_cast<int>(forward_floats(layer))) / kPanel;
  const int depth = forward ? 1 + padded(layer.inputs) : padded(layer.outputs);
  const int feature = line / depth * kPanel + index % kPanel;
  const int output = forward ? feature : line % depth;
  const int input = forward ? line % depth - 1 : feature;
  if (output >= layer.outputs || input >= layer.inputs) return 0.0f;
  if (input < 0) return layer.bias ? layer.bias[output] : 0.0f;
  return layer.weight[int64_t{output} * layer.inputs + input];
}

// blockIdx.y is the network.
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const __grid_constant__ Launch launch, int* not_finite) {
  const Network& network = launch.networks[blockIdx.y];
  const int first = blockIdx.x * kThreads + threadIdx.x, stride = gridDim.x * kThreads;
  float* packed = launch.packed + launch.first_packed[blockIdx.y];
  for (int l = 0; l < network.layers; ++l) {
    const Layer& layer = launch.layers[network.first_layer + l];
    for (int index = first; index < packed_floats(layer); index += stride) {
      report_unless_finite(packed[index] = packed_weight(layer, index), not_finite);
    }
    packed += packed_floats(layer);
  }
  const Search& search = launch.search;
  for (int index = first; network.input_shift && index < search.width; index += stride) {
    report_unless_finite(network.input_shift[index], not_finite);
  }
  // All networks' blocks share out x.
  for (int64_t index = int64_t{blockIdx.y} * stride + first; index < search.rows * search.width;
       index += int64_t{gridDim.y} * stride) {
    report_unless_finite(search.x[index], not_finite);
  }
}

}  // namespace advmimo::cuda
