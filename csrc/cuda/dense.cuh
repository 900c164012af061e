// A block's tile of rows through one dense layer, either way.
//
// Weights lie in shared memory as torch has them, [outputs][inputs], for both directions. A thread
// sums kQuad features of kThreadRows rows in registers, from quads of weights. All padding is 0.
#pragma once

#include <cuda_pipeline.h>

#include "common/activations.h"
#include "cuda/block.cuh"
#include "cuda/plan.h"

namespace advmimo::cuda {

// Part of a layer's weights; the counts include padding.
struct Patch {
  int first_output, outputs, first_input, inputs;
};

// Starts to copy a patch to shared memory; `finish_copies` completes it.
ADVMIMO_INLINE void start_copy(const Layer& layer, const Patch& patch, float* to, int stride) {
  const int quads = patch.inputs / kQuad;
  for (int index = threadIdx.x; index < patch.outputs * quads; index += kThreads) {
    const int row = index / quads, column = index % quads * kQuad;
    const int output = patch.first_output + row, input = patch.first_input + column;
    const int present = output < layer.outputs ? layer.inputs - input : 0;
    const float* source = layer.weight + (present > 0 ? int64_t{output} * layer.inputs + input : 0);
    float* destination = to + row * stride + column;
    if (present >= kQuad && is_aligned(source)) {
      __pipeline_memcpy_async(destination, source, sizeof(float) * kQuad);
    } else {
      Pack<float, kQuad> quad;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) quad.at[i] = i < present ? source[i] : 0.0f;
      store(destination, quad);
    }
  }
  __pipeline_commit();
}

ADVMIMO_INLINE void finish_copies() {
  __pipeline_wait_prior(0);
  __syncthreads();
}

ADVMIMO_INLINE int resident_floats(const Layer& layer) {
  return padded(layer.outputs) * weight_stride(layer.inputs);
}

template <int kTileRows, int kThreadRows>
class Dense {
 public:
  // `weights` is the layout's; with `stage_floats` of 0 the weights are resident there.
  ADVMIMO_INLINE Dense(float* weights, int stage_floats)
      : weights_(weights),
        stage_floats_(stage_floats),
        slot_(threadIdx.x / kRowSlots),
        row_(threadIdx.x % kRowSlots * kThreadRows) {}

  // out = activation(W in + bias), and its slopes. `resident` is this layer's offset, if any.
  ADVMIMO_INLINE void forward(const Layer& layer, int resident, const float* in, float* out,
                              float* slopes) {
    for (int first = 0; first < layer.outputs; first += kPass) {
      const int count = at_most(padded(layer.outputs) - first, int{kPass}), slots = count / kQuad;
      // A thread's outputs are `slots` apart, so that neighbours read from different banks.
      Sums sums;
#pragma unroll
      for (int b = 0; b < kQuad; ++b) {
        const int output = first + slot_ + b * slots;
        const float bias = layer.bias && output < layer.outputs ? layer.bias[output] : 0.0f;
#pragma unroll
        for (int r = 0; r < kThreadRows; ++r) sums[b].at[r] = bias;
      }
      multiply<true>(layer, resident, first, count, in, sums);
      if (slot_ >= slots) continue;
      with_known(layer.activation, [&](auto known) {
        constexpr Activation kKind = decltype(known)::kind;
#pragma unroll
        for (int b = 0; b < kQuad; ++b) {
          const int output = first + slot_ + b * slots;
          Rows value, slope;
#pragma unroll
          for (int r = 0; r < kThreadRows; ++r) {
            const Activated<float> result = activate(kKind, sums[b].at[r], layer.parameter);
            value.at[r] = output < layer.outputs ? result.value : 0.0f;
            slope.at[r] = result.slope;
          }
          store(out + output * kTileRows + row_, value);
          if (kKind != Activation::kNone) store(slopes + output * kTileRows + row_, slope);
        }
      });
    }
    __syncthreads();
  }

  // out = W^T in, times `slopes` unless that is null, plus what `out` held if `add`.
  ADVMIMO_INLINE void backward(const Layer& layer, int resident, const float* in, float* out,
                               const float* slopes, bool add) {
    for (int first = 0; first < layer.inputs; first += kPass) {
      const int count = at_most(padded(layer.inputs) - first, int{kPass});
      Sums sums = {};
      multiply<false>(layer, resident, first, count, in, sums);
      if (slot_ >= count / kQuad) continue;
#pragma unroll
      for (int b = 0; b < kQuad; ++b) {
        const int input = first + slot_ * kQuad + b, at = input * kTileRows + row_;
        Rows result = sums[b];
        if (slopes || add) {
          const Rows other = load<kThreadRows>(slopes ? slopes + at : out + at);
#pragma unroll
          for (int r = 0; r < kThreadRows; ++r) {
            result.at[r] = slopes ? result.at[r] * other.at[r] : result.at[r] + other.at[r];
          }
        }
        store(out + at, input < layer.inputs ? result : Rows{});
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int kRowSlots = kTileRows / kThreadRows;
  static constexpr int kPass = pass_width(kTileRows, kThreadRows);
  static constexpr int kStageDepth = stage_weights(kTileRows) / kPass;
  using Rows = Pack<float, kThreadRows>;
  using Sums = Rows[kQuad];

  // Adds the products for `count` features from `first` on: outputs forward, inputs backward.
  template <bool kForward>
  ADVMIMO_INLINE void multiply(const Layer& layer, int resident, int first, int count,
                               const float* in, Sums& sums) {
    const int depth = padded(kForward ? layer.inputs : layer.outputs);
    if (stage_floats_ == 0) {
      const int stride = weight_stride(layer.inputs);
      const float* patch = weights_ + resident + (kForward ? first * stride : first);
      accumulate<kForward>(patch, stride, count, in, depth, sums);
      return;
    }
    // While one stage is read the other fills. It was last read before the latest barrier.
    constexpr int kStride = (kForward ? kStageDepth : kPass) + kQuad;
    const auto fill_next_stage = [&](int from) {
      const int part = at_most(depth - from, int{kStageDepth});
      stage_ = stage_floats_ - stage_;
      start_copy(layer,
                 kForward ? Patch{first, count, from, part} : Patch{from, part, first, count},
                 weights_ + stage_, kStride);
    };
    fill_next_stage(0);
    for (int from = 0; from < depth; from += kStageDepth) {
      finish_copies();
      const float* patch = weights_ + stage_;
      if (from + kStageDepth < depth) fill_next_stage(from + kStageDepth);
      accumulate<kForward>(patch, kStride, count, in + from * kTileRows,
                           at_most(depth - from, int{kStageDepth}), sums);
    }
  }

  template <bool kForward>
  ADVMIMO_INLINE void accumulate(const float* patch, int stride, int count, const float* in,
                                 int depth, Sums& sums) const {
    const int slots = count / kQuad;
    if (slot_ >= slots) return;
    const float* weights = patch + slot_ * (kForward ? stride : kQuad);
    const int between = kForward ? slots * stride : stride, ahead = kQuad * (kForward ? 1 : stride);
    in += row_;
#pragma unroll 2
    for (int k = 0; k < depth; k += kQuad, weights += ahead, in += kQuad * kTileRows) {
      Pack<float, kQuad> quads[kQuad];
#pragma unroll
      for (int q = 0; q < kQuad; ++q) quads[q] = load<kQuad>(weights + q * between);
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const Rows values = load<kThreadRows>(in + j * kTileRows);
#pragma unroll
        for (int b = 0; b < kQuad; ++b) {
          const float weight = kForward ? quads[b].at[j] : quads[j].at[b];
#pragma unroll
          for (int r = 0; r < kThreadRows; ++r) {
            sums[b].at[r] = multiply_add(weight, values.at[r], sums[b].at[r]);
          }
        }
      }
    }
  }

  float* const weights_;
  const int stage_floats_;
  const int slot_, row_;  // this thread's features within a pass, and its first row
  int stage_ = 0;         // the offset of the stage that was filled last
};

}  // namespace advmimo::cuda
