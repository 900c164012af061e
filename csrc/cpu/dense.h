// A tile of rows through dense layers, forward and backward. Rows lie along the SIMD lanes, so a
// weight is a broadcast, and no lane ever meets another. kUsed is the vectors that hold rows.
#pragma once

#include "common/activations.h"
#include "cpu/kernels.h"
#include "cpu/vector.h"

#define ADVMIMO_UNROLL _Pragma("GCC unroll 8")

namespace advmimo::cpu::ADVMIMO_ISA {

// sums[b] += sum over k of weight(b, k) * in[k]
template <int kUsed, class Weight>
ADVMIMO_INLINE void accumulate(Vector (&sums)[kBlock][kUsed], const Feature* in, int64_t count,
                               const Weight& weight) {
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < count; ++k) {
    ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
      const Vector factor = splat<Vector>(weight(b, k));
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
        sums[b][v] = multiply_add(factor, in[k][v], sums[b][v]);
      }
    }
  }
}

// out = W in + bias, straight from the caller's weights. The padding repeats the last output.
template <int kUsed>
void multiply(const Layer& layer, const Feature* in, Feature* out) {
  for (int first = 0; first < layer.outputs; first += kBlock) {
    const float* rows[kBlock];
    Vector sums[kBlock][kUsed];
    ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
      const int64_t output = at_most(first + b, layer.outputs - 1);
      rows[b] = layer.weight + output * layer.inputs;
      const Vector bias = splat<Vector>(layer.bias ? layer.bias[output] : 0.0f);
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) sums[b][v] = bias;
    }
    accumulate(sums, in, layer.inputs, [&](int b, int64_t k) { return rows[b][k]; });
    ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) out[first + b][v] = sums[b][v];
    }
  }
}

// Calls store(input, v, sum) with each element of W^T in, padding included.
template <int kUsed, class Store>
void multiply_transposed(const Layer& layer, const float* transposed, const Feature* in,
                         Store store) {
  for (int first = 0; first < layer.inputs; first += kBlock) {
    const float* block = transposed + int64_t{first} * layer.outputs;
    Vector sums[kBlock][kUsed];
    ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) sums[b][v] = Vector{};
    }
    accumulate(sums, in, layer.outputs, [&](int b, int64_t k) { return block[k * kBlock + b]; });
    ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) store(first + b, v, sums[b][v]);
    }
  }
}

template <int kUsed>
void activate_layer(const Layer& layer, Feature* values, Feature* slopes) {
  const Vector parameter = splat<Vector>(layer.parameter);
  const int64_t padded = round_up(layer.outputs, kBlock);
  with_known(layer.activation, [=](auto known) {
    for (int64_t j = 0; j < padded; ++j) {
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
        const Activated<Vector> result = activate(decltype(known)::kind, values[j][v], parameter);
        values[j][v] = result.value;
        slopes[j][v] = result.slope;
      }
    }
  });
}

// One network's trip from the tile's x to its outputs, and back to the input gradient.
template <int kUsed>
class Pass {
 public:
  Pass(const LoopWork& work, const Network& network)
      : work_(work),
        network_(network),
        layers_(work.job->layers + network.first_layer),
        current_(features(work.scratch.front)),
        spare_(features(work.scratch.back)),
        slopes_(features(work.scratch.slopes)) {}

  // Returns the outputs, which the caller replaces by the objective's gradient.
  Feature* forward() {
    const Feature* in = features(work_.scratch.x);
    if (network_.input_shift) {
      for (int i = 0; i < layers_[0].inputs; ++i) {
        for (int v = 0; v < kUsed; ++v) current_[i][v] = in[i][v] + network_.input_shift[i];
      }
      in = current_;
    }
    for (int l = 0; l < network_.layers; ++l) {
      multiply<kUsed>(layers_[l], in, spare_);
      activate_layer<kUsed>(layers_[l], spare_, slopes_);
      slopes_ += round_up(layers_[l].outputs, kBlock);
      swap();
      in = current_;
    }
    return current_;
  }

  // Writes the input gradient to the scratch, or adds it to that of the group's earlier networks.
  void backward(bool add) {
    const float* const* transposed = work_.transposed + network_.first_layer;
    const int last = network_.layers - 1;
    slopes_ -= round_up(layers_[last].outputs, kBlock);
    for (int j = 0; j < layers_[last].outputs; ++j) {
      for (int v = 0; v < kUsed; ++v) current_[j][v] *= slopes_[j][v];
    }
    for (int l = last; l > 0; --l) {
      slopes_ -= round_up(layers_[l].inputs, kBlock);
      multiply_transposed<kUsed>(layers_[l], transposed[l], current_,
                                 [out = spare_, slopes = slopes_](int i, int v, const Vector& sum) {
                                   out[i][v] = sum * slopes[i][v];
                                 });
      swap();
    }
    multiply_transposed<kUsed>(
        layers_[0], transposed[0], current_,
        [out = features(work_.scratch.gradient), add](int i, int v, const Vector& sum) {
          out[i][v] = add ? out[i][v] + sum : sum;
        });
  }

 private:
  void swap() {
    Feature* const previous = current_;
    current_ = spare_;
    spare_ = previous;
  }

  const LoopWork& work_;
  const Network& network_;
  const Layer* const layers_;
  Feature *current_, *spare_, *slopes_;
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
