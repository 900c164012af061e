// A batch norm in training, on one panel of all the rows. Its sums are in float64.
#pragma once

#include "cpu/training/panels.h"

namespace advmimo::cpu::ADVMIMO_ISA::train {

// Also moves the running statistics.
inline void normalise(const Layer* layer, int64_t panel, int64_t rows) {
  const Panel* const in = values_of(layer[-1], panel);
  double mean[kPanel] = {}, squares[kPanel] = {};
  for (int64_t row = 0; row < rows; ++row) {
    for (int j = 0; j < kPanel; ++j) mean[j] += in[row].numbers()[j];
  }
  for (double& each : mean) each /= rows;
  for (int64_t row = 0; row < rows; ++row) {
    for (int j = 0; j < kPanel; ++j) {
      const double offset = in[row].numbers()[j] - mean[j];
      squares[j] += offset * offset;
    }
  }
  const int64_t first = panel * kPanel;
  for (int j = 0; j < kPanel; ++j) {
    layer->batch_mean[first + j] = static_cast<float>(mean[j]);
    layer->batch_scale[first + j] =
        static_cast<float>(1 / __builtin_sqrt(squares[j] / rows + layer->epsilon));
  }
  const auto move = [share = layer->momentum](float& running, double own) {
    running = static_cast<float>(running + share * (own - running));
  };
  for (int j = 0; layer->mean && j < features_in(*layer, panel); ++j) {
    move(layer->mean[first + j], mean[j]);
    move(layer->variance[first + j], squares[j] / (rows - 1));
  }
  const Panel centre = panels_at(layer->batch_mean)[panel];
  const Panel scale =
      panels_at(layer->batch_scale)[panel] * per_feature(*layer, layer->weight, panel, 1);
  const Panel shift = per_feature(*layer, layer->bias, panel, 0);
  Panel* const out = values_of(*layer, panel);
  for (int64_t row = 0; row < rows; ++row) put(out[row], (in[row] - centre) * scale + shift);
}

struct BatchNormGradients {
  Panel weight, bias;
};

inline BatchNormGradients batch_norm_gradients(const Layer* layer, int64_t panel, int64_t rows) {
  const Panel *const in = values_of(layer[-1], panel), *const deltas = deltas_of(*layer, panel);
  const Panel centre = panels_at(layer->batch_mean)[panel];
  double weight[kPanel] = {}, bias[kPanel] = {};
  for (int64_t row = 0; row < rows; ++row) {
    for (int j = 0; j < kPanel; ++j) {
      const double delta = deltas[row].numbers()[j];
      weight[j] += delta * (in[row].numbers()[j] - centre.numbers()[j]);
      bias[j] += delta;
    }
  }
  BatchNormGradients sums;
  for (int j = 0; j < kPanel; ++j) {
    sums.weight.numbers()[j] =
        static_cast<float>(weight[j] * layer->batch_scale[panel * kPanel + j]);
    sums.bias.numbers()[j] = static_cast<float>(bias[j]);
  }
  return sums;
}

// Calls finish(row, the gradient of the layer's input).
template <class Finish>
ADVMIMO_INLINE void pull_through_batch_norm(const Layer* layer, int64_t panel, int64_t rows,
                                            const Finish& finish) {
  const Panel *const in = values_of(layer[-1], panel), *const deltas = deltas_of(*layer, panel);
  const Panel centre = panels_at(layer->batch_mean)[panel];
  const Panel own_scale = panels_at(layer->batch_scale)[panel], share = all(1.0f / rows);
  const BatchNormGradients sums = batch_norm_gradients(layer, panel, rows);
  const Panel mean = sums.bias * share, trend = sums.weight * share * own_scale;
  const Panel scale = own_scale * per_feature(*layer, layer->weight, panel, 1);
  for (int64_t row = 0; row < rows; ++row) {
    finish(row, (deltas[row] - mean - (in[row] - centre) * trend) * scale);
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA::train
