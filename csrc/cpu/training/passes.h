// One layer forward, and backward as far as the deltas of its input.
#pragma once

#include "common/activations.h"
#include "cpu/training/batch_norm.h"
#include "cpu/training/dropout.h"
#include "cpu/training/sparse.h"
#include "cpu/transpose.h"

namespace advmimo::cpu::ADVMIMO_ISA::train {

// The weights of one panel of outputs, for both directions.
inline void pack(const Layer* layer, int64_t panel) {
  const int64_t inputs = layer[-1].width, first = panel * kPanel;
  const int outputs = features_in(*layer, panel);
  const float* const weights = layer->weight + first * inputs;
  for (int64_t from = 0; from * kPanel < inputs; ++from) {
    const int count = features_in(layer[-1], from);
    Panel block[kPanel];
    for (int j = 0; j < kPanel; ++j) {
      put(block[j], j < outputs ? load(weights + j * inputs + from * kPanel, count) : Panel{});
    }
    for (int j = 0; layer->backward_weights && j < outputs; ++j) {
      put(panels_at(layer->backward_weights)[from * layer->width + first + j], block[j]);
    }
    Panel* const out = panels_at(layer->forward_weights) + panel * inputs + from * kPanel;
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int of_inputs = quarter / 2, of_outputs = quarter % 2;
      Vector square[kLanes];
      for (int j = 0; j < kLanes; ++j) square[j] = block[of_outputs * kLanes + j].half[of_inputs];
      transpose(square);
      for (int j = 0; j < kLanes; ++j) {
        const int input = of_inputs * kLanes + j;
        if (input < count) out[input].half[of_outputs] = square[j];
      }
    }
  }
}

inline void activate(const Layer& layer, int64_t panel, Range rows) {
  Panel *const values = values_of(layer, panel), *const slopes = deltas_of(layer, panel);
  const Vector parameter = splat<Vector>(layer.parameter);
  with_known(layer.activation, [=](auto known) {
    for (int64_t row = rows.first; row < rows.end; ++row) {
      for (int h = 0; h < 2; ++h) {
        const Activated<Vector> result = decltype(known)::apply(values[row].half[h], parameter);
        values[row].half[h] = result.value;
        slopes[row].half[h] = result.slope;
      }
    }
  });
  if (layer.dropout > 0) Dropout(layer).apply(panel, rows, values, slopes);
}

// Calls body(row, panel, its place among the layer's outside rows, its features), in their order.
template <class Body>
ADVMIMO_INLINE void for_outside(const Layer layer, Range rows, Range panels, const Body& body) {
  for (int64_t row = rows.first; row < rows.end; ++row) {
    float* const numbers = layer.outside + row * layer.outside_stride;
    for (int64_t panel = panels.first; panel < panels.end; ++panel) {
      body(row, panel, numbers + panel * kPanel, features_in(layer, panel));
    }
  }
}

inline Product forward_product(const Layer* layer, int64_t panel) {
  const int inputs = layer[-1].width;
  return {values_of(layer[-1], 0),
          layer->panel_stride,
          inputs,
          panels_at(layer->forward_weights) + panel * inputs,
          per_feature(*layer, layer->bias, panel, 0),
          values_of(*layer, panel),
          false};
}

inline Product backward_product(const Layer* layer, int64_t panel) {
  return {deltas_of(*layer, 0),
          layer->panel_stride,
          layer->width,
          panels_at(layer->backward_weights) + panel * layer->width,
          Panel{},
          deltas_of(layer[-1], panel),
          layer[-1].has_slopes};
}

inline void forward(const Layer* layer, Range rows, Range panels) {
  if (layer->kind == Kind::kInput) {
    for_outside(*layer, rows, panels, [own = *layer](auto row, auto panel, float* at, int count) {
      put(values_of(own, panel)[row], load(at, count));
    });
  } else if (layer->kind == Kind::kOutput) {
    for_outside(*layer, rows, panels, [in = layer[-1]](auto row, auto panel, float* at, int count) {
      store(values_of(in, panel)[row], count, at);
    });
    return;
  }
  const bool may_skip = layer->kind == Kind::kDense && leaves_zeros(layer[-1]);
  const int64_t done = may_skip ? multiply_sparsely(forward_product, layer, rows, panels.end) : 0;
  for (int64_t panel = panels.first; panel < panels.end; ++panel) {
    Panel* const out = values_of(*layer, panel);
    if (layer->kind == Kind::kDense) {
      if (panel >= done) multiply(forward_product(layer, panel), rows);
    } else if (layer->kind == Kind::kBatchNorm) {
      normalise(layer, panel, rows.end);
    } else if (layer->kind == Kind::kDivide) {
      const Panel* const in = values_of(layer[-1], panel);
      const Panel divisor = per_feature(*layer, layer->weight, panel, 1);
      for (int64_t row = rows.first; row < rows.end; ++row) put(out[row], in[row] / divisor);
    } else if (layer->kind != Kind::kInput) {
      const Panel* const in = values_of(layer[-1], panel);
      const Panel centre = per_feature(*layer, layer->mean, panel, 0);
      const Panel scale = per_feature(*layer, layer->weight, panel, 1);
      const Panel shift = per_feature(*layer, layer->bias, panel, 0);
      for (int64_t row = rows.first; row < rows.end; ++row) {
        put(out[row], (in[row] - centre) * scale + shift);
      }
    }
    if (layer->has_slopes) activate(*layer, panel, rows);
  }
}

// As in torch, nothing passes a ReLU that is off: not even the infinite gradient of a root at 0.
ADVMIMO_INLINE Panel through_slopes(const Panel& slopes, const Panel& gradient) {
  Panel product = slopes * gradient;
  ADVMIMO_UNROLL for (int h = 0; h < 2; ++h) {
    product.half[h] = slopes.half[h] == Vector{} ? Vector{} : product.half[h];
  }
  return product;
}

// `panels` are those of the layer's input.
inline void backward(const Layer* layer, Range rows, Range panels) {
  const Layer in = layer[-1];
  const auto finish = [&in](int64_t row, int64_t panel, const Panel& gradient) {
    Panel& delta = deltas_of(in, panel)[row];
    put(delta, in.has_slopes ? through_slopes(delta, gradient) : gradient);
  };
  if (layer->kind == Kind::kOutput) {
    return for_outside(*layer, rows, panels, [&](auto row, auto panel, float* at, int count) {
      finish(row, panel, load(at, count));
    });
  }
  const bool may_skip = layer->kind == Kind::kDense && leaves_zeros(*layer);
  const int64_t done = may_skip ? multiply_sparsely(backward_product, layer, rows, panels.end) : 0;
  for (int64_t panel = panels.first; panel < panels.end; ++panel) {
    if (layer->kind == Kind::kDense) {
      if (panel >= done) multiply(backward_product(layer, panel), rows);
    } else if (layer->kind == Kind::kBatchNorm) {
      pull_through_batch_norm(layer, panel, rows.end, [&](int64_t row, const Panel& gradient) {
        finish(row, panel, gradient);
      });
    } else {
      const Panel scale = per_feature(*layer, layer->weight, panel, 1);
      for (int64_t row = rows.first; row < rows.end; ++row) {
        const Panel& delta = deltas_of(*layer, panel)[row];
        finish(row, panel, layer->kind == Kind::kDivide ? delta / scale : delta * scale);
      }
    }
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA::train
