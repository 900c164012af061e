// A tile of rows through dense layers, forward and backward. Rows lie along the SIMD lanes, so a
// weight is a broadcast, and no lane ever meets another. kUsed is the vectors that hold rows.
#pragma once

#include "common/activations.h"
#include "cpu/coarse_product.h"
#include "cpu/kernels.h"
#include "cpu/masks.h"
#include "cpu/product.h"
#include "cpu/sparse_product.h"

namespace advmimo::cpu::ADVMIMO_ISA {

template <int kUsed, class Function>
ADVMIMO_INLINE void activate_all(Feature* values, Feature* slopes, int count, Function function) {
  for (int j = 0; j < count; ++j) {
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
      const Activated<Vector> result = function(values[j][v]);
      values[j][v] = result.value;
      slopes[j][v] = result.slope;
    }
  }
}

// Replaces a layer's sums by their activations, and writes the slopes.
template <int kUsed>
void activate_layer(const Layer& layer, Feature* out, Feature* slopes) {
  using Elu = Known<activation_number("elu")>;
  if (layer.activation == Elu::kind && layer.parameter == 1.0f) {
    return activate_all<kUsed>(out, slopes, layer.outputs,
                               [](Vector x) { return Elu::apply_unit(x); });
  }
  with_known(layer.activation, [&](auto known) {
    activate_all<kUsed>(out, slopes, layer.outputs,
                        [parameter = splat<Vector>(layer.parameter)](Vector x) {
                          return decltype(known)::apply(x, parameter);
                        });
  });
}

// `product(finish)` calls finish(output, v, sum) with each of the layer's sums. Only ReLU is cheap
// enough to gain from being applied in the product's registers.
template <int kUsed, class Product>
ADVMIMO_INLINE void activate_product(const Layer& layer, Feature* out, Feature* slopes,
                                     Product product) {
  using Relu = Known<activation_number("relu")>;
  if (layer.activation == Relu::kind) {
    return product([=](int64_t j, int v, Vector sum) {
      const Activated<Vector> result = Relu::apply(sum, Vector{});
      out[j][v] = result.value;
      slopes[j][v] = result.slope;
    });
  }
  product([=](int64_t j, int v, Vector sum) { out[j][v] = sum; });
  activate_layer<kUsed>(layer, out, slopes);
}

template <int kUsed>
ADVMIMO_INLINE Columns columns_of(const Feature* tile) {
  return {{*tile, *tile + 1, *tile + 2}, kVectors, kUsed};
}

// out = activation(W in + bias), and its slopes.
template <int kUsed>
void forward_layer(const Layer& layer, const PackedLayer& packed, const Feature* in, Feature* out,
                   Feature* slopes) {
  activate_product<kUsed>(layer, out, slopes, [&](auto finish) {
    const float* const panels = packed.forward_panels;
    if (panels && multiply_sparse_inputs(panels, columns_of<kUsed>(in), layer.inputs, layer.outputs,
                                         finish)) {
      return;
    }
    multiply<kUsed, true>(packed.forward, in, layer.inputs, layer.outputs, finish);
  });
}

// The same in 16 bits. It spoils `in`.
template <int kUsed>
void forward_layer_coarsely(const Layer& layer, const CoarseWeights& matrix, Feature* in,
                            Feature* out, Feature* slopes) {
  activate_product<kUsed>(layer, out, slopes, [&](auto finish) {
    multiply_coarsely<kUsed>(matrix, in, layer.inputs, layer.outputs,
                             [=, biases = matrix.biases](int64_t j, int v, Vector sum) {
                               finish(j, v, sum + biases[j]);
                             });
  });
}

// One network's trip from the tile's x to its outputs, and back to the input gradient.
template <int kUsed>
class DensePass {
 public:
  DensePass(const LoopWork& work, int network)
      : work_(work),
        network_(work.job->networks[network]),
        layers_(work.job->layers + network_.first_layer),
        packed_(work.packed + network_.first_layer),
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
      if (const CoarseWeights& coarse = packed_[l].coarse_forward; coarse.pairs) {
        // Never a first layer, so its input is `current_`.
        forward_layer_coarsely<kUsed>(layers_[l], coarse, current_, spare_, slopes_);
      } else {
        forward_layer<kUsed>(layers_[l], packed_[l], in, spare_, slopes_);
      }
      slopes_ += round_up(layers_[l].outputs, kBlock);
      swap();
      in = current_;
    }
    return current_;
  }

  // Writes the input gradient to the scratch, or adds it to that of the group's earlier networks.
  void backward(bool add) {
    const int last = network_.layers - 1;
    slopes_ -= round_up(layers_[last].outputs, kBlock);
    for (int j = 0; j < layers_[last].outputs; ++j) {
      for (int v = 0; v < kUsed; ++v) current_[j][v] *= slopes_[j][v];
    }
    for (int l = last; l > 0; --l) {
      slopes_ -= round_up(layers_[l].inputs, kBlock);
      pull_back(l, [out = spare_, slopes = slopes_](int64_t i, int v, Vector sum) {
        out[i][v] = sum * slopes[i][v];
      });
      swap();
    }
    Feature* const gradient = features(work_.scratch.gradient);
    Feature* const out = add ? spare_ : gradient;
    pull_back(0, [out](int64_t i, int v, Vector sum) { out[i][v] = sum; });
    for (int i = 0; add && i < layers_[0].inputs; ++i) {
      for (int v = 0; v < kUsed; ++v) gradient[i][v] += out[i][v];
    }
  }

 private:
  // Calls finish(input, v, sum) with each element of W^T current_.
  template <class Finish>
  void pull_back(int l, Finish finish) {
    const Layer& layer = layers_[l];
    if (const CoarseWeights& coarse = packed_[l].coarse_backward; coarse.pairs) {
      multiply_coarsely<kUsed>(coarse, current_, layer.outputs, layer.inputs, finish);
    } else if (!pull_back_sparsely(l, finish)) {
      multiply<kUsed, false>(packed_[l].backward, current_, layer.outputs, layer.inputs, finish);
    }
  }

  // A layer has forward panels only behind a ReLU, whose slopes are `slopes_`.
  template <class Finish>
  ADVMIMO_INLINE bool pull_back_sparsely(int l, Finish finish) {
    const Layer& layer = layers_[l];
    const Columns in = columns_of<kUsed>(current_);
    const auto is_live = [slopes = slopes_](int64_t i, int v) {
      return where_above(slopes[i][v], Vector{}) != Mask{};
    };
    const float *const own = packed_[l].backward_panels, *const forward = packed_[l].forward_panels;
    if (own && multiply_sparse_inputs(own, in, layer.outputs, layer.inputs, finish)) return true;
    return forward && pull_back_to_live(forward, in, layer.inputs, layer.outputs, is_live, finish);
  }

  void swap() {
    Feature* const previous = current_;
    current_ = spare_;
    spare_ = previous;
  }

  const LoopWork& work_;
  const Network& network_;
  const Layer* const layers_;
  const PackedLayer* const packed_;
  Feature *current_, *spare_, *slopes_;
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
