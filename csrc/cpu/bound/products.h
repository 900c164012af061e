// The bounds' matrix products. They take only listed terms, so a neuron that is 0 costs nothing.
#pragma once

#include "cpu/bound/network.h"
#include "cpu/vector.h"

namespace advmimo::cpu::ADVMIMO_ISA {

ADVMIMO_INLINE Vector* vectors(float* array) { return reinterpret_cast<Vector*>(array); }
ADVMIMO_INLINE const Vector* vectors(const float* array) {
  return reinterpret_cast<const Vector*>(array);
}

// out[b][v] += sum over t of rows[b][terms[t]] * vectors_of(t)[v]. Inlined, it would spill.
template <int kRows, int kUsed, class VectorsOf>
__attribute__((noinline)) void add_listed(const float* const (&rows)[kRows], const int* terms,
                                          int count, VectorsOf vectors_of,
                                          Vector* const (&out)[kRows], int wanted_rows) {
  Vector sums[kRows][kUsed];
  const float* own[kRows];
  ADVMIMO_UNROLL for (int b = 0; b < kRows; ++b) {
    own[b] = rows[b];
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) sums[b][v] = Vector{};
  }
  ADVMIMO_ROLLED for (int64_t t = 0; t < count; ++t) {
    const int64_t term = terms[t];
    const Vector* const in = vectors_of(t, term);
    Vector values[kUsed];
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) values[v] = in_register(in[v]);
    ADVMIMO_UNROLL for (int b = 0; b < kRows; ++b) {
      const Vector factor = splat<Vector>(own[b][term]);
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) add_product(sums[b][v], factor, values[v]);
    }
  }
  ADVMIMO_UNROLL for (int b = 0; b < kRows; ++b) {
    if (b >= wanted_rows) break;
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) out[b][v] += sums[b][v];
  }
}

// Some rows of a value, and the rows of a node to which their products are added.
struct RowGroup {
  static constexpr int kMost = 4;
  const float* in[kMost];
  float* out[kMost];
  int count;
};

// Neurons lie along the lanes. `entries` is one of the link's three matrices.
inline void multiply_forward(const BoundNode& node, const Link& link, const float* entries,
                             const ValueState& source, const RowGroup& group) {
  constexpr int kRows = RowGroup::kMost;
  const float* in[kRows];
  for (int b = 0; b < kRows; ++b) in[b] = group.in[b < group.count ? b : 0];
  if (link.row_starts) {
    for (int output = 0; output < node.width; ++output) {
      float sums[kRows] = {};
      for (int64_t at = link.row_starts[output]; at < link.row_starts[output + 1]; ++at) {
        for (int b = 0; b < kRows; ++b) sums[b] += entries[at] * in[b][link.columns[at]];
      }
      for (int b = 0; b < group.count; ++b) group.out[b][output] += sums[b];
    }
    return;
  }
  const int64_t stride = node.stride;
  for (int done = 0; done < source.live_count; done += kTermsInSum) {
    const int count = at_most(source.live_count - done, kTermsInSum);
    for (int first = 0; first < node.width; first += kTileRows) {
      Vector* out[kRows] = {};
      for (int b = 0; b < group.count; ++b) out[b] = vectors(group.out[b] + first);
      const auto column = [=](int64_t, int64_t term) {
        return vectors(entries + first + term * stride);
      };
      if (node.width - first <= kLanes) {
        add_listed<kRows, 1>(in, source.live + done, count, column, out, group.count);
      } else {
        add_listed<kRows, kVectors>(in, source.live + done, count, column, out, group.count);
      }
    }
  }
}

// The same for `count` rows that follow each other in memory.
inline void multiply_rows(const BoundNode& node, const Link& link, const ValueState& source,
                          const float* in, int64_t in_stride, float* out, int count) {
  for (int first = 0; first < count; first += RowGroup::kMost) {
    RowGroup group{{}, {}, at_most(count - first, RowGroup::kMost)};
    for (int b = 0; b < group.count; ++b) {
      group.in[b] = in + (first + b) * in_stride;
      group.out[b] = out + (first + b) * int64_t{node.stride};
    }
    multiply_forward(node, link, link.weights, source, group);
  }
}

enum Mark : uint8_t { kDead, kUntouched, kTouched };

template <int kUsed>
ADVMIMO_INLINE Vector* touch(ValueState& value, int neuron) {
  Vector* const coefficients = features(value.coefficients)[neuron];
  if (value.marks[neuron] == kUntouched) {
    value.marks[neuron] = kTouched;
    value.touched[value.touched_count++] = neuron;
    for (int v = 0; v < kUsed; ++v) coefficients[v] = Vector{};
  }
  return coefficients;
}

// Functions lie along the lanes: scaled[t] weighs the node's neuron terms[t]. A sparse matrix
// touches only what those neurons read, so a convolution costs no more than its receptive field.
template <int kUsed>
void multiply_backward(const BoundNode& node, const Link& link, const int* terms, int count,
                       const Feature* scaled, ValueState& target) {
  if (link.row_starts) {
    for (int t = 0; t < count; ++t) {
      Vector own[kUsed];
      for (int v = 0; v < kUsed; ++v) own[v] = scaled[t][v];
      const int64_t end = link.row_starts[terms[t] + 1];
      for (int64_t at = link.row_starts[terms[t]]; at < end; ++at) {
        if (target.marks[link.columns[at]] == kDead) continue;
        Vector* const out = touch<kUsed>(target, link.columns[at]);
        const Vector weight = splat<Vector>(link.weights[at]);
        for (int v = 0; v < kUsed; ++v) out[v] = multiply_add(weight, own[v], out[v]);
      }
    }
    return;
  }
  // Fewer vectors leave registers for more rows, which hide the sums' latency.
  constexpr int kRows = kUsed == 1 ? 8 : kBlock;
  const int live_count = target.live_count;
  for (int at = 0; at < live_count; ++at) touch<kUsed>(target, target.live[at]);
  for (int done = 0; done < count; done += kTermsInSum) {
    const auto row = [in = scaled + done](int64_t t, int64_t) { return in[t]; };
    for (int first = 0; first < live_count; first += kRows) {
      const float* weights[kRows];
      Vector* out[kRows];
      for (int b = 0; b < kRows; ++b) {
        const int64_t input = target.live[at_most(first + b, live_count - 1)];
        weights[b] = link.weights + input * node.stride;
        out[b] = features(target.coefficients)[input];
      }
      add_listed<kRows, kUsed>(weights, terms + done, at_most(count - done, kTermsInSum), row, out,
                               live_count - first);
    }
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
