// Shares a layer's rows among threads. No result depends on how many there are.
#pragma once

#include "cpu/images/job.h"

namespace advmimo::cpu::images {

// `bias` may be null.
void forward(const Convolution& layer, const float* x, const float* weight, const float* bias,
             float* outputs, const Kernels& kernels, int threads);

// The padding is at most an axis's reach.
void input_gradient(const Convolution& layer, const float* output_gradient, const float* weight,
                    float* gradient, const Kernels& kernels, int threads);

void weight_gradients(const Convolution& layer, const float* x, const float* output_gradient,
                      float* of_weight, float* of_bias, const Kernels& kernels, int threads);

// `places` are in a plane. As in torch, the first of equals wins, but the last NaN.
void max_pool(const Pool& pool, const float* x, float* outputs, int64_t* places, int threads);

}  // namespace advmimo::cpu::images
