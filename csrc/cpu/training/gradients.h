// From a layer's inputs and deltas to its weights' gradients.
#pragma once

#include "cpu/training/batch_norm.h"
#include "cpu/training/sparse.h"

namespace advmimo::cpu::ADVMIMO_ISA::train {

// Rows are summed in runs of at most so many, whose operands stay in the first cache.
constexpr int kRunRows = 256;

// The first run writes a gradient, and the others add to it.
ADVMIMO_INLINE void write_sum(const Panel& sum, bool adds, int count, float* gradient) {
  store(adds ? load(gradient, count) + sum : sum, count, gradient);
}

// A run's share of the gradient of a panel of outputs by a panel of inputs.
struct Share {
  const Panel *deltas, *inputs;
  int rows, input_count;
  float* gradient;
  int64_t stride;
  bool adds;
};

template <int kOutputs>
__attribute__((noinline)) void add_block(const Share& share, int64_t output) {
  float* const gradient = share.gradient + output * share.stride;
  Vector sums[kOutputs][2];
  ADVMIMO_UNROLL for (int m = 0; m < kOutputs; ++m) {
    __builtin_prefetch(gradient + m * share.stride, 1);
    sums[m][0] = sums[m][1] = Vector{};
  }
  add_terms<1, kPanel>(sums, share.deltas->numbers() + output, share.inputs, share.rows);
  Panel block[kOutputs];
  ADVMIMO_UNROLL for (int m = 0; m < kOutputs; ++m) put(block[m], {{sums[m][0], sums[m][1]}});
  ADVMIMO_ROLLED for (int m = 0; m < kOutputs; ++m) {
    write_sum(block[m], share.adds, share.input_count, gradient + m * share.stride);
  }
}

// As `add_block`, for a panel's outputs and the whole groups of input panels, if the deltas are
// sparse. Returns the first input panel that is left.
inline int64_t add_sparsely(const Layer* layer, int64_t panel, const Panel* deltas, Range rows,
                            bool adds, Range input_panels) {
  const int count = static_cast<int>(rows.end - rows.first), outputs = features_in(*layer, panel);
  const int64_t end = input_panels.end - (input_panels.end - input_panels.first) % kGroupPanels;
  if (!leaves_zeros(*layer) || end == input_panels.first || count < kLeastTerms ||
      count_nonzeros(deltas, count) > kMostDensity * count * outputs) {
    return input_panels.first;
  }
  // They fit, by the count above; the list that is being written needs room for one term more.
  static_assert(kMostDensity * kRunRows * kPanel + 1 < kListedTerms);
  Lists lists;
  for (int j = 0; j < outputs; ++j)
    lists.add<kPanel>(deltas->numbers() + j, kPanel * kPanel, count);
  const Layer in = layer[-1];
  for (int64_t from = input_panels.first; from < end; from += kGroupPanels) {
    for (int j = 0; j < outputs; ++j) {
      float* const gradient =
          layer->weight_gradient + (panel * kPanel + j) * in.width + from * kPanel;
      Panel sums[kGroupPanels];
      ADVMIMO_UNROLL for (int p = 0; p < kGroupPanels; ++p) {
        __builtin_prefetch(gradient + p * kPanel, 1);
        put(sums[p], Panel{});
      }
      lists.multiply(j, values_of(in, from) + rows.first, in.panel_stride, sums);
      ADVMIMO_UNROLL for (int p = 0; p < kGroupPanels; ++p) {
        write_sum(sums[p], adds, features_in(in, from + p), gradient + p * kPanel);
      }
    }
  }
  return end;
}

// The part that has the first panel of inputs also writes the bias's gradient.
inline void add_run(const Layer* layer, Range rows, const float* factors, bool adds, Range panels,
                    Range input_panels) {
  const int count = static_cast<int>(rows.end - rows.first);
  const int64_t inputs = layer[-1].width;
  for (int64_t panel = panels.first; panel < panels.end; ++panel) {
    const int outputs = features_in(*layer, panel);
    const Panel* const deltas = deltas_of(*layer, panel) + rows.first;
    Panel scaled[kRunRows], sum{};
    for (int row = 0; row < count; ++row) {
      put(scaled[row], deltas[row] * all(factors[row]));
      put(sum, sum + scaled[row]);
    }
    if (layer->trains_bias && input_panels.first == 0) {
      write_sum(sum, adds, outputs, layer->bias_gradient + panel * kPanel);
    }
    if (!layer->trains_weight) continue;
    const int64_t left = add_sparsely(layer, panel, scaled, rows, adds, input_panels);
    for (int64_t from = left; from < input_panels.end; ++from) {
      const Share share{scaled,
                        values_of(layer[-1], from) + rows.first,
                        count,
                        features_in(layer[-1], from),
                        layer->weight_gradient + (panel * inputs + from) * kPanel,
                        inputs,
                        adds};
      in_blocks({0, outputs}, [&](auto height, int64_t at) { add_block<height()>(share, at); });
    }
  }
}

// A record whose factor is 0 ends a run and is never read, since 0 times NaN would be NaN.
inline void sum_gradients(const Layer* layer, const training::Records& records, Range panels,
                          Range input_panels) {
  const int64_t rows = records.count * records.views;
  if (layer->kind == Kind::kBatchNorm) {
    for (int64_t panel = panels.first; panel < panels.end; ++panel) {
      const BatchNormGradients sums = batch_norm_gradients(layer, panel, rows);
      const int count = features_in(*layer, panel);
      if (layer->trains_weight) store(sums.weight, count, layer->weight_gradient + panel * kPanel);
      if (layer->trains_bias) store(sums.bias, count, layer->bias_gradient + panel * kPanel);
    }
    return;
  }
  float factors[kRunRows];
  bool adds = false;
  for (int64_t first = 0; first < rows;) {
    int count = 0;
    for (; count < kRunRows && first + count < rows; ++count) {
      factors[count] = records.factors ? records.factors[(first + count) / records.views] : 1;
      if (factors[count] == 0) break;
    }
    if (count) add_run(layer, {first, first + count}, factors, adds, panels, input_panels);
    adds |= count > 0;
    first += at_least(count, 1);
  }
  if (!adds) add_run(layer, {0, 0}, factors, false, panels, input_panels);
}

}  // namespace advmimo::cpu::ADVMIMO_ISA::train
