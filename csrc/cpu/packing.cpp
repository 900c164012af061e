#include "cpu/packing.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace advmimo::cpu {
namespace {

// Every block is a multiple of this, and a loop of fixed length is vectorised.
constexpr int kQuad = 4;

// What a 1 is worth in each input's weights: as little as lets them fit 16 bits, and lets their
// sum of products fit 32 whatever the gradient. Truncation never makes a weight larger.
std::vector<double> coarse_units(const Layer& layer) {
  constexpr double kLargestWeight = INT16_MAX,
                   kLargestTotal = INT32_MAX / (kLargestCoarseValue + 1.0);
  std::vector<double> units(layer.inputs, __FLT_MIN__), totals(layer.inputs);
  for (int64_t o = 0; o < layer.outputs; ++o) {
    for (int i = 0; i < layer.inputs; ++i) {
      const double size = std::abs(layer.weight[o * layer.inputs + i]);
      units[i] = std::max(units[i], size * (1 / kLargestWeight));
      totals[i] += size;
    }
  }
  for (int i = 0; i < layer.inputs; ++i) units[i] = std::max(units[i], totals[i] / kLargestTotal);
  return units;
}

}  // namespace

// The padding repeats the last output.
void pack_forward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed) {
  const int64_t padded = round_up(layer.outputs, block), length = layer.inputs + int64_t{1};
  float* const array = arrays.make<float>(padded * length);
  for (int64_t first = 0; first < padded; first += kQuad) {
    float* out = array + first / block * block * length + first % block;
    const float* rows[kQuad];
    for (int b = 0; b < kQuad; ++b) {
      const int64_t output = std::min<int64_t>(first + b, layer.outputs - 1);
      rows[b] = layer.weight + output * layer.inputs;
      out[b] = layer.bias ? layer.bias[output] : 0.0f;
    }
    for (int i = 0; i < layer.inputs; ++i) {
      const float column[kQuad] = {rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
      std::copy_n(column, kQuad, out += block);
    }
  }
  packed.forward = array;
}

void pack_backward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed) {
  float* out = arrays.make<float>(round_up(layer.inputs, block) * layer.outputs);
  packed.backward = out;
  for (int first = 0; first < layer.inputs; first += block) {
    const int count = std::min(block, layer.inputs - first);
    const float* source = layer.weight + first;
    for (int o = 0; o < layer.outputs; ++o, out += block, source += layer.inputs) {
      if (count == block) {
        for (int b = 0; b < block; b += kQuad) std::copy_n(source + b, kQuad, out + b);
      } else {
        std::fill(std::copy_n(source, count, out), out + block, 0.0f);
      }
    }
  }
}

void pack_coarse(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed) {
  const int64_t padded = round_up(layer.inputs, block), pairs = (layer.outputs + 1) / 2;
  uint32_t* const array = arrays.zeros<uint32_t>(padded * pairs);
  float* const rounded_units = arrays.zeros<float>(padded);
  const std::vector<double> units = coarse_units(layer);
  for (int i = 0; i < layer.inputs; ++i) {
    uint32_t* const column = array + i / block * block * pairs + i % block;
    const double gain = 1 / units[i];
    for (int64_t o = 0; o < layer.outputs; ++o) {
      const auto weight = static_cast<int16_t>(layer.weight[o * layer.inputs + i] * gain);
      column[o / 2 * block] |= uint32_t{static_cast<uint16_t>(weight)} << o % 2 * 16;
    }
    rounded_units[i] = static_cast<float>(units[i]);
  }
  packed.coarse = array;
  packed.coarse_units = rounded_units;
}

}  // namespace advmimo::cpu
