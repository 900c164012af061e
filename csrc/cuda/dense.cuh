// A block's tile of rows through one dense layer, either way.
//
// The warps take the layer's panels in turn. No two of them need the same weight, so weights go
// from the cache straight to registers, and only a layer's end needs a barrier. All padding is 0.
#pragma once

#include "common/activations.h"
#include "cuda/block.cuh"
#include "cuda/plan.h"

namespace advmimo::cuda {

template <int kRows>
class Dense {
 public:
  static constexpr int kPitch = value_pitch(kRows);

  // Threads that share rows or weights are 1 or 2 lanes apart, so that their loads can merge.
  ADVMIMO_INLINE Dense()
      : feature_((threadIdx.x % kWarp / (2 * kRowSlots) * 2 + threadIdx.x % 2) * kQuad),
        row_(threadIdx.x / 2 % kRowSlots * kRun) {}

  // out = activation(W in + bias), and its slopes.
  ADVMIMO_INLINE void forward(const Layer& layer, const float* packed, const float* in, float* out,
                              float* slopes) const {
    const int depth = padded(layer.inputs);
    for (int panel = first_panel(); panel < panels(layer.outputs); panel += warps()) {
      const float* biases = packed + panel * (1 + depth) * kPanel + feature_;
      const Weights bias = load<kQuad>(biases);
      Sums sums;
      each_run([&](int b, int run, int) {
#pragma unroll
        for (int r = 0; r < kRun; ++r) sums[b][run].at[r] = bias.at[b];
      });
      multiply(biases + kPanel, in, depth, sums);
      const int first = panel * kPanel + feature_;
      if (first >= padded(layer.outputs)) continue;
      const auto finish = [&](auto known, int feature, int row, const Run& sum) {
        using Function = decltype(known);
        Run value, slope;
#pragma unroll
        for (int r = 0; r < kRun; ++r) {
          const Activated<float> result = Function::apply(sum.at[r], layer.parameter);
          value.at[r] = feature < layer.outputs ? result.value : 0.0f;
          slope.at[r] = result.slope;
        }
        store(out + feature * kPitch + row, value);
        if (Function::kind != Activation::kNone) store(slopes + feature * kRows + row, slope);
      };
      if (static_cast<int>(layer.activation) < kUnrolled) {
        with_known<0, kUnrolled>(layer.activation, [&](auto known) {
          each_run([&](int b, int run, int row) { finish(known, first + b, row, sums[b][run]); });
        });
        continue;
      }
      each_run(
          [&](int b, int run, int row) { store(out + (first + b) * kPitch + row, sums[b][run]); });
#pragma unroll 1
      for (int at = 0; at < kQuad * kRuns; ++at) {
        const int feature = first + at / kRuns, row = row_of(at % kRuns);
        const Run sum = load<kRun>(out + feature * kPitch + row);
        with_known<kUnrolled>(layer.activation,
                              [&](auto known) { finish(known, feature, row, sum); });
      }
    }
  }

  // out = W^T in, times `slopes` unless that is null.
  ADVMIMO_INLINE void backward(const Layer& layer, const float* packed, const float* in, float* out,
                               const float* slopes) const {
    each_backward_panel(layer, packed, in, [&](int first, Sums& sums) {
      if (slopes) combine(sums, slopes + first * kRows, [](float a, float b) { return a * b; });
      each_run([&](int b, int run, int row) {
        store(out + (first + b) * kPitch + row, first + b < layer.inputs ? sums[b][run] : Run{});
      });
    });
  }

  // The same for the first layer: gradient = W^T in, plus what it held if `add`.
  ADVMIMO_INLINE void backward_to_input(const Layer& layer, const float* packed, const float* in,
                                        float* gradient, bool add) const {
    each_backward_panel(layer, packed, in, [&](int first, Sums& sums) {
      float* own = gradient + first * kRows;
      if (add) combine(sums, own, [](float a, float b) { return a + b; });
      each_run([&](int b, int run, int row) { store(own + b * kRows + row, sums[b][run]); });
    });
  }

 private:
  // A thread's rows are runs of neighbours, each of which moves in one access.
  static constexpr int kRun = kRows / kRowSlots < kQuad ? kRows / kRowSlots : kQuad;
  static constexpr int kRuns = kRows / kRowSlots / kRun;
  static constexpr int kAhead = weights_ahead(kRows);
  // Later activations go through `out` in a loop. Unrolled, they would take a fifth more registers.
  static constexpr int kUnrolled = activation_number("gelu");
  using Run = Pack<float, kRun>;
  using Weights = Pack<float, kQuad>;
  using Sums = Run[kQuad][kRuns];

  static ADVMIMO_INLINE int first_panel() { return threadIdx.x / kWarp; }
  static ADVMIMO_INLINE int warps() { return blockDim.x / kWarp; }
  ADVMIMO_INLINE int row_of(int run) const { return row_ + run * kRowSlots * kRun; }

  // Calls visit(feature of the quad, run, the run's first row in the tile).
  template <class Visit>
  ADVMIMO_INLINE void each_run(const Visit& visit) const {
#pragma unroll
    for (int b = 0; b < kQuad; ++b) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) visit(b, run, row_of(run));
    }
  }

  template <class Operation>
  ADVMIMO_INLINE void combine(Sums& sums, const float* others, const Operation& operation) const {
    each_run([&](int b, int run, int row) {
      const Run other = load<kRun>(others + b * kRows + row);
#pragma unroll
      for (int r = 0; r < kRun; ++r)
        sums[b][run].at[r] = operation(sums[b][run].at[r], other.at[r]);
    });
  }

  // Calls finish(the thread's first input, its sums).
  template <class Finish>
  ADVMIMO_INLINE void each_backward_panel(const Layer& layer, const float* packed, const float* in,
                                          const Finish& finish) const {
    const int depth = padded(layer.outputs);
    for (int panel = first_panel(); panel < panels(layer.inputs); panel += warps()) {
      Sums sums = {};
      multiply(packed + forward_floats(layer) + panel * depth * kPanel + feature_, in, depth, sums);
      const int first = panel * kPanel + feature_;
      if (first < padded(layer.inputs)) finish(first, sums);
    }
  }

  // While one set of weights is used the other arrives.
  ADVMIMO_INLINE void multiply(const float* weights, const float* in, int depth, Sums& sums) const {
    Weights even[kAhead], odd[kAhead];
    fetch(even, weights);
    in += row_;
#pragma unroll 1
    for (; depth >= 2 * kAhead; depth -= 2 * kAhead, in += 2 * kAhead * kPitch) {
      fetch(odd, weights += kAhead * kPanel);
      accumulate(even, in, sums);
      fetch(even, weights += kAhead * kPanel);
      accumulate(odd, in + kAhead * kPitch, sums);
    }
    if (kAhead == kDepthUnit && depth > 0) accumulate(even, in, sums);
  }

  static ADVMIMO_INLINE void fetch(Weights (&set)[kAhead], const float* weights) {
#pragma unroll
    for (int k = 0; k < kAhead; ++k) set[k] = load_early(weights + k * kPanel);
  }

  static ADVMIMO_INLINE void accumulate(const Weights (&set)[kAhead], const float* in, Sums& sums) {
#pragma unroll
    for (int k = 0; k < kAhead; ++k) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Run values = load<kRun>(in + k * kPitch + run * kRowSlots * kRun);
#pragma unroll
        for (int b = 0; b < kQuad; ++b) {
#pragma unroll
          for (int r = 0; r < kRun; ++r) {
            sums[b][run].at[r] = multiply_add(set[k].at[b], values.at[r], sums[b][run].at[r]);
          }
        }
      }
    }
  }

  const int feature_, row_;  // this thread's first, within a panel and within the tile
};

}  // namespace advmimo::cuda
