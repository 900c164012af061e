#include "cpu/packing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/panels.h"

namespace advmimo::cpu {
namespace {

// Every block is a multiple of this, and a loop of fixed length is vectorised.
constexpr int kQuad = 4;

// What a 1 is worth in the weights of one result, from the largest and the total of their sizes: as
// little as lets them fit 16 bits, and lets their sum of products fit 32 whatever the values.
// Truncation never makes a weight larger, and the 1% is for the total's rounding.
float coarse_unit(float largest, float total) {
  constexpr float kLargestWeight = INT16_MAX, kLargestTotal = 0.99f * 0x1p31f / kLargestCoarseValue;
  return std::max({largest / kLargestWeight, total / kLargestTotal, __FLT_MIN__});
}

float coarse_unit_of_row(const float* weights, int count) {
  // Side by side, so that the loop is vectorised.
  constexpr int kParts = 16;
  float largest[kParts] = {}, totals[kParts] = {};
  for (int first = 0; first < count; first += kParts) {
    const auto take = [&](int part) {
      const float size = std::abs(weights[first + part]);
      largest[part] = at_least(largest[part], size);
      totals[part] += size;
    };
    if (first + kParts <= count) {
      _Pragma("GCC unroll 1") for (int part = 0; part < kParts; ++part) take(part);
    } else {
      for (int part = 0; part < count - first; ++part) take(part);
    }
  }
  return coarse_unit(*std::max_element(largest, largest + kParts),
                     std::accumulate(totals, totals + kParts, 0.0f));
}

uint32_t coarse_pair(float even, float odd) {
  return (static_cast<uint32_t>(static_cast<int32_t>(even)) & 0xffff) |
         static_cast<uint32_t>(static_cast<int32_t>(odd)) << 16;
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
  flush_subnormals(array, padded * length);
  packed.forward = array;
}

void pack_backward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed) {
  const int64_t size = round_up(layer.inputs, block) * layer.outputs;
  float *const array = arrays.make<float>(size), *out = array;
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
  flush_subnormals(array, size);
  packed.backward = array;
}

// The padding repeats the last output.
void pack_coarse_forward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed) {
  const int64_t padded = round_up(layer.outputs, block), inputs = layer.inputs;
  const int64_t pairs = (inputs + 1) / 2;
  uint32_t* const array = arrays.make<uint32_t>(padded * pairs);
  float *const units = arrays.make<float>(padded), *const biases = arrays.make<float>(padded);
  std::vector<uint32_t> rows(kQuad * pairs);
  for (int64_t first = 0; first < padded; first += kQuad) {
    for (int b = 0; b < kQuad; ++b) {
      const int64_t output = std::min<int64_t>(first + b, layer.outputs - 1);
      const float* const weights = layer.weight + output * inputs;
      units[first + b] = coarse_unit_of_row(weights, layer.inputs);
      biases[first + b] = layer.bias ? layer.bias[output] : 0.0f;
      const float gain = 1 / units[first + b];
      uint32_t* const row = rows.data() + b * pairs;
      for (int64_t p = 0; p < inputs / 2; ++p) {
        row[p] = coarse_pair(weights[2 * p] * gain, weights[2 * p + 1] * gain);
      }
      if (inputs % 2) row[pairs - 1] = coarse_pair(weights[inputs - 1] * gain, 0);
    }
    uint32_t* out = array + first / block * block * pairs + first % block;
    for (int64_t p = 0; p < pairs; ++p, out += block) {
      for (int b = 0; b < kQuad; ++b) out[b] = rows[b * pairs + p];
    }
  }
  packed.coarse_forward = {array, units, biases};
}

void pack_coarse_backward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed) {
  const int64_t padded = round_up(layer.inputs, block), inputs = layer.inputs;
  const int64_t outputs = layer.outputs, pairs = (outputs + 1) / 2;
  std::vector<float> largest(inputs), totals(inputs), gains(inputs);
  for (int64_t o = 0; o < outputs; ++o) {
    for (int64_t i = 0; i < inputs; ++i) {
      const float size = std::abs(layer.weight[o * inputs + i]);
      largest[i] = at_least(largest[i], size);
      totals[i] += size;
    }
  }
  float* const units = arrays.zeros<float>(padded);
  for (int64_t i = 0; i < inputs; ++i) {
    units[i] = coarse_unit(largest[i], totals[i]);
    gains[i] = 1 / units[i];
  }
  // A cache line of each block at a time; the blocks lie a power of two apart.
  constexpr int kPairsAtOnce = 4;
  uint32_t* const array = arrays.make<uint32_t>(padded * pairs);
  std::vector<uint32_t> rows(kPairsAtOnce * padded);
  for (int64_t first = 0; first < pairs; first += kPairsAtOnce) {
    const int64_t count = std::min<int64_t>(kPairsAtOnce, pairs - first);
    for (int64_t p = 0; p < count; ++p) {
      const float* const even = layer.weight + 2 * (first + p) * inputs;
      const bool is_whole = 2 * (first + p) + 1 < outputs;
      const float* const odd = is_whole ? even + inputs : even;
      const uint32_t kept = is_whole ? 0xffffffff : 0xffff;
      for (int64_t i = 0; i < inputs; ++i) {
        rows[p * padded + i] = coarse_pair(even[i] * gains[i], odd[i] * gains[i]) & kept;
      }
    }
    uint32_t* out = array + first * block;
    for (int64_t i = 0; i < padded; i += block, out += block * pairs) {
      for (int64_t p = 0; p < count; ++p) {
        for (int b = 0; b < block; b += kQuad) {
          std::copy_n(&rows[p * padded + i + b], kQuad, out + p * block + b);
        }
      }
    }
  }
  packed.coarse_backward = {array, units, nullptr};
}

void pack_forward_panels(const Layer& layer, int lanes, Arrays& arrays, PackedLayer& packed) {
  packed.forward_panels = pack_panels(
      layer.inputs, layer.outputs, lanes, arrays,
      [&](int64_t input, int64_t output) { return layer.weight[output * layer.inputs + input]; },
      [&](int output) { return layer.bias ? layer.bias[output] : 0.0f; });
}

void pack_backward_panels(const Layer& layer, int lanes, Arrays& arrays, PackedLayer& packed) {
  packed.backward_panels = pack_panels(
      layer.outputs, layer.inputs, lanes, arrays,
      [&](int64_t output, int64_t input) { return layer.weight[output * layer.inputs + input]; },
      [](int) { return 0.0f; });
}

}  // namespace advmimo::cpu
