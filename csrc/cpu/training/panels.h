// Panels of features, and their products. A sum takes its terms in one order, whatever the panel's
// width and the block's height, so no result depends on how the work was shared out.
#pragma once

#include <type_traits>

#include "cpu/training/job.h"
#include "cpu/vector.h"

namespace advmimo::cpu::ADVMIMO_ISA::train {

using training::Kind;
using training::Layer;
using training::Range;

constexpr int kPanel = 2 * kLanes;
// A block holds kMostBlockRows x 2 sums in registers: 12 of 16, or 16 of 32.
constexpr int kMostBlockRows = kLanes == 16 ? 8 : 6;

struct Panel {
  Vector half[2];
  ADVMIMO_INLINE float* numbers() { return reinterpret_cast<float*>(half); }
  ADVMIMO_INLINE const float* numbers() const { return reinterpret_cast<const float*>(half); }
};

ADVMIMO_INLINE Panel operator+(const Panel& a, const Panel& b) {
  return {{a.half[0] + b.half[0], a.half[1] + b.half[1]}};
}

ADVMIMO_INLINE Panel operator-(const Panel& a, const Panel& b) {
  return {{a.half[0] - b.half[0], a.half[1] - b.half[1]}};
}

ADVMIMO_INLINE Panel operator*(const Panel& a, const Panel& b) {
  return {{a.half[0] * b.half[0], a.half[1] * b.half[1]}};
}

ADVMIMO_INLINE Panel operator/(const Panel& a, const Panel& b) {
  return {{a.half[0] / b.half[0], a.half[1] / b.half[1]}};
}

ADVMIMO_INLINE Panel all(float number) { return {{splat<Vector>(number), splat<Vector>(number)}}; }

// By halves: GCC copies a whole struct 16 bytes at a time.
ADVMIMO_INLINE void put(Panel& to, const Panel& from) {
  to.half[0] = from.half[0];
  to.half[1] = from.half[1];
}

ADVMIMO_INLINE Panel* panels_at(float* array) { return reinterpret_cast<Panel*>(array); }

ADVMIMO_INLINE Panel* values_of(const Layer& layer, int64_t panel) {
  return panels_at(layer.values) + panel * layer.panel_stride;
}

ADVMIMO_INLINE Panel* deltas_of(const Layer& layer, int64_t panel) {
  return panels_at(layer.deltas) + panel * layer.panel_stride;
}

// How many of a panel's features the layer has. What lies past them never enters a result.
ADVMIMO_INLINE int features_in(const Layer& layer, int64_t panel) {
  return static_cast<int>(at_most<int64_t>(layer.width - panel * kPanel, kPanel));
}

using LooseVector [[gnu::aligned(4), gnu::may_alias]] = Vector;

// From a user's array, with zeros after `count`.
ADVMIMO_INLINE Panel load(const float* from, int count) {
  if (count == kPanel) {
    return {{*reinterpret_cast<const LooseVector*>(from),
             *reinterpret_cast<const LooseVector*>(from + kLanes)}};
  }
  Panel panel{};
  for (int j = 0; j < count; ++j) panel.numbers()[j] = from[j];
  return panel;
}

ADVMIMO_INLINE void store(const Panel& panel, int count, float* to) {
  if (count == kPanel) {
    *reinterpret_cast<LooseVector*>(to) = panel.half[0];
    *reinterpret_cast<LooseVector*>(to + kLanes) = panel.half[1];
    return;
  }
  Panel spilled;
  put(spilled, panel);
  for (int j = 0; j < count; ++j) to[j] = spilled.numbers()[j];
}

// A panel of one of the layer's arrays that have a number for each feature.
ADVMIMO_INLINE Panel per_feature(const Layer& layer, const float* array, int64_t panel,
                                 float if_absent) {
  if (!array || !layer.stride) return all(array ? *array : if_absent);
  return load(array + panel * kPanel, features_in(layer, panel));
}

template <int kRowStep, int kRows>
ADVMIMO_INLINE void add_term(Vector (&sums)[kRows][2], const float* a, const Panel& b) {
  const Vector low = in_register(b.half[0]), high = in_register(b.half[1]);
  ADVMIMO_UNROLL for (int m = 0; m < kRows; ++m) {
    const Vector factor = splat<Vector>(a[m * kRowStep]);
    add_product(sums[m][0], factor, low);
    add_product(sums[m][1], factor, high);
  }
}

// sums[m] += the sum over k of a[m * kRowStep + k * kTermStep] * b[k].
template <int kRowStep, int kTermStep, int kRows>
ADVMIMO_INLINE void add_terms(Vector (&sums)[kRows][2], const float* a, const Panel* b, int terms) {
  const Panel *const whole = b + terms / 4 * 4, *const end = b + terms;
  for (; b < whole; a += 4 * kTermStep, b += 4) {
    add_term<kRowStep>(sums, a, b[0]);
    add_term<kRowStep>(sums, a + kTermStep, b[1]);
    add_term<kRowStep>(sums, a + 2 * kTermStep, b[2]);
    add_term<kRowStep>(sums, a + 3 * kTermStep, b[3]);
  }
  for (; terms % 4 && b < end; a += kTermStep, ++b) add_term<kRowStep>(sums, a, *b);
}

template <int kRows = kMostBlockRows, class Body>
ADVMIMO_INLINE void with_height(int64_t height, int64_t first, const Body& body) {
  if (height == kRows) return body(std::integral_constant<int, kRows>{}, first);
  if constexpr (kRows > 1) with_height<kRows - 1>(height, first, body);
}

// Calls body(height, first) for blocks of rows. The last three share out what is left, since fewer
// sums than 8 would wait for each other.
template <class Body>
ADVMIMO_INLINE void in_blocks(Range rows, const Body& body) {
  while (const int64_t left = rows.end - rows.first) {
    const int64_t blocks = (left + kMostBlockRows - 1) / kMostBlockRows;
    const int64_t height = blocks > 3 ? kMostBlockRows : (left + blocks - 1) / blocks;
    with_height(height, rows.first, body);
    rows.first += height;
  }
}

// A layer's values or deltas, times one panel of packed weights.
struct Product {
  const Panel* in;
  int64_t panel_stride;
  int terms;
  const Panel* weights;
  Panel start;
  Panel* out;
  bool scales_out;  // `out` has slopes, by which the sums are multiplied
};

template <int kRows>
__attribute__((noinline)) void multiply_block(const Product& product, int64_t row,
                                              const Panel* upcoming) {
  Panel* const out = product.out + row;
  Vector sums[kRows][2];
  ADVMIMO_UNROLL for (int m = 0; m < kRows; ++m) {
    __builtin_prefetch(out + m, 1);
    sums[m][0] = product.start.half[0];
    sums[m][1] = product.start.half[1];
  }
  const Panel *in = product.in + row, *weights = product.weights;
  int left = product.terms;
  for (; left >= kPanel; left -= kPanel, in += product.panel_stride, weights += kPanel) {
    __builtin_prefetch(upcoming++, 0, 2);
    __builtin_prefetch(upcoming++, 0, 2);
    add_terms<kPanel, 1>(sums, in->numbers(), weights, kPanel);
  }
  ADVMIMO_ROLLED for (int k = 0; k < left; ++k) {
    add_term<kPanel>(sums, in->numbers() + k, weights[k]);
  }
  if (product.scales_out) {
    ADVMIMO_UNROLL for (int m = 0; m < kRows; ++m) {
      put(out[m], out[m] * Panel{{sums[m][0], sums[m][1]}});
    }
  } else {
    ADVMIMO_UNROLL for (int m = 0; m < kRows; ++m) put(out[m], {{sums[m][0], sums[m][1]}});
  }
}

// Each block fetches a part of the next panel's weights, which lie after this one's.
inline void multiply(const Product& product, Range rows) {
  const Panel* upcoming = product.weights + product.terms;
  const Panel* const last = upcoming + product.terms - product.terms / kPanel * 2;
  in_blocks(rows, [&](auto height, int64_t row) {
    multiply_block<height()>(product, row, upcoming);
    upcoming = at_most(upcoming + product.terms / kPanel * 2, last);
  });
}

}  // namespace advmimo::cpu::ADVMIMO_ISA::train
