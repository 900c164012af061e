// Dropout, whose mask is a hash of the layer's key, the row and the feature.
#pragma once

#include "cpu/training/panels.h"

namespace advmimo::cpu::ADVMIMO_ISA::train {

class Dropout {
 public:
  explicit Dropout(const Layer& layer)
      : key_(layer.key),
        least_kept_(static_cast<int32_t>(static_cast<int64_t>(layer.dropout * 0x1p32) + INT32_MIN)),
        scale_(static_cast<float>(1 / (1 - layer.dropout))) {}

  // As in torch it multiplies, so a NaN that is dropped stays one.
  void apply(int64_t panel, Range rows, Panel* values, Panel* slopes) const {
    Bits features[2];
    for (int j = 0; j < kPanel; ++j) {
      features[j / kLanes][j % kLanes] = static_cast<uint32_t>(panel * kPanel + j) * 0x9e3779b9u;
    }
    const Dropout own = *this;
    for (int64_t row = rows.first; row < rows.end; ++row) {
      const uint64_t key = training::subkey(own.key_, row);
      const Panel mask{{own.mask(features[0], key), own.mask(features[1], key)}};
      put(values[row], values[row] * mask);
      put(slopes[row], slopes[row] * mask);
    }
  }

 private:
  using Bits = Lanes<Vector>::Bits;
  using Signed = VectorOf<int32_t>::Type;

  // The two rounds of Wellons's lowbias32, each with half of the row's key.
  ADVMIMO_INLINE Vector mask(Bits bits, uint64_t key) const {
    bits += static_cast<uint32_t>(key);
    bits = (bits ^ bits >> 16) * 0x7feb352du + static_cast<uint32_t>(key >> 32);
    bits = (bits ^ bits >> 15) * 0x846ca68bu;
    return bit_cast<Signed>(bits) < least_kept_ ? Vector{} : splat<Vector>(scale_);
  }

  uint64_t key_;
  int32_t least_kept_;
  float scale_;
};

}  // namespace advmimo::cpu::ADVMIMO_ISA::train
