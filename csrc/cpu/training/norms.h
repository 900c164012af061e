// Each record's norm of its gradient, from a layer's inputs and deltas.
#pragma once

#include "cpu/training/panels.h"

namespace advmimo::cpu::ADVMIMO_ISA::train {

// So many records go through a panel together, which reads it in the order that it lies.
constexpr int kRecordsAtOnce = 64;

// A dot product in float64, where no product of floats is rounded or lost. Feature j goes to sum
// j % kSums, so the result is the same for every width of vector.
class Dot {
 public:
  ADVMIMO_INLINE void add(const Panel& a, const Panel& b) {
    ADVMIMO_UNROLL for (int h = 0; h < 2; ++h) {
      const Halves x = widened(a.half[h]), y = widened(b.half[h]);
      sums_[2 * h % kParts] += x.low * y.low;
      sums_[(2 * h + 1) % kParts] += x.high * y.high;
    }
  }

  double total() const {
    const auto pair = [this](int j) { return sum(j) + sum(j + 4); };
    return (pair(0) + pair(2)) + (pair(1) + pair(3));
  }

 private:
  using Doubles = VectorOf<double>::Type;
  struct Halves {
    Doubles low, high;
  };
  static constexpr int kSums = 8, kDoubles = kLanes / 2, kParts = kSums / kDoubles;

  static ADVMIMO_INLINE Halves widened(Vector x) {
    return bit_cast<Halves>(__builtin_convertvector(x, Wide));
  }

  double sum(int j) const { return sums_[j / kDoubles][j % kDoubles]; }

  Doubles sums_[kParts] = {};
};

// Of two of each record's rows in a layer's values or deltas, from the first record's.
struct RowPairs {
  int64_t one, other, views;
  int count;
};

inline void add_dots(const Layer& layer, float* array, const RowPairs pairs, Dot* dots) {
  const auto for_pairs = [&](int64_t panel, const auto& body) {
    const Panel* const rows = panels_at(array) + panel * layer.panel_stride;
    for (int at = 0; at < pairs.count; ++at) {
      body(dots[at], rows[pairs.one + at * pairs.views], rows[pairs.other + at * pairs.views]);
    }
  };
  const int64_t whole = layer.width / kPanel;
  for (int64_t panel = 0; panel < whole; ++panel) {
    const int64_t ahead = panel + 1 < whole ? layer.panel_stride : 0;
    if (pairs.one == pairs.other) {
      for_pairs(panel, [ahead](Dot& dot, const Panel& a, const Panel&) {
        __builtin_prefetch(&a + ahead);
        dot.add(a, a);
      });
    } else {
      for_pairs(panel, [ahead](Dot& dot, const Panel& a, const Panel& b) {
        __builtin_prefetch(&a + ahead);
        dot.add(a, b);
      });
    }
  }
  if (const int rest = layer.width % kPanel) {
    for_pairs(whole, [rest](Dot& dot, const Panel& a, const Panel& b) {
      dot.add(load(a.numbers(), rest), load(b.numbers(), rest));
    });
  }
}

// A record's gradient is the sum of d x^T over its rows, so its squared norm is that of
// (d . d')(x . x') over their pairs. The bias is a weight whose input is 1.
inline void add_squared_norms(const Layer* layer, Range records, int64_t views, double* norms) {
  // Views that cancel here leave their rounding in the float32 sum, so the norm allows for that.
  const double allowance = views > 1 ? (1.0 * layer->width + layer[-1].width) * 0x1p-23 : 0;
  for (int64_t first = records.first; first < records.end; first += kRecordsAtOnce) {
    const int count = static_cast<int>(at_most<int64_t>(records.end - first, kRecordsAtOnce));
    double sums[kRecordsAtOnce] = {};
    for (int64_t one = first * views; one < (first + 1) * views; ++one) {
      for (int64_t other = first * views; other <= one; ++other) {
        const RowPairs pairs{one, other, views, count};
        Dot inputs[kRecordsAtOnce], deltas[kRecordsAtOnce];
        if (layer->trains_weight) add_dots(layer[-1], layer[-1].values, pairs, inputs);
        add_dots(*layer, layer->deltas, pairs, deltas);
        const double times = one == other ? 1 + allowance : 2;
        for (int at = 0; at < count; ++at) {
          sums[at] += deltas[at].total() * (inputs[at].total() + layer->trains_bias) * times;
        }
      }
    }
    for (int at = 0; at < count; ++at) norms[first + at] += sums[at];
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA::train
