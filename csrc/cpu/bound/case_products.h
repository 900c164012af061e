// A node's matrices times a tile of cases, dense or sparse, in both directions.
#pragma once

#include "cpu/bound/cases.h"
#include "cpu/product.h"

namespace advmimo::cpu::ADVMIMO_ISA {

struct AddTo {
  Feature* out;
  ADVMIMO_INLINE void operator()(int64_t output, int v, Vector sum) const { out[output][v] += sum; }
};

// out += matrix * in
template <int kUsed>
void add_forward(const CaseMatrix& matrix, int inputs, int outputs, const Feature* in,
                 Feature* out) {
  if (matrix.forward) return multiply<kUsed, true>(matrix.forward, in, inputs, outputs, AddTo{out});
  for (int row = 0; row < outputs; ++row) {
    Vector sums[kUsed] = {};
    for (int64_t at = matrix.starts[row]; at < matrix.starts[row + 1]; ++at) {
      const Vector weight = splat<Vector>(matrix.weights[at]);
      for (int v = 0; v < kUsed; ++v) add_product(sums[v], weight, in[matrix.columns[at]][v]);
    }
    for (int v = 0; v < kUsed; ++v) out[row][v] += sums[v];
  }
}

// out += factor * (a row of the matrix)
template <int kUsed>
ADVMIMO_INLINE void add_row(const CaseMatrix& matrix, int row, const Feature& factor,
                            Feature* out) {
  for (int64_t at = matrix.starts[row]; at < matrix.starts[row + 1]; ++at) {
    const Vector weight = splat<Vector>(matrix.weights[at]);
    Feature& sum = out[matrix.columns[at]];
    for (int v = 0; v < kUsed; ++v) sum[v] = multiply_add(weight, factor[v], sum[v]);
  }
}

template <int kUsed>
ADVMIMO_INLINE bool is_zero(const Feature& values) {
  auto nonzero = values[0] != Vector{};
  for (int v = 1; v < kUsed; ++v) nonzero |= values[v] != Vector{};
  int any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= nonzero[lane];
  return !any;
}

// out += in * matrix. Behind one neuron of a convolution, most of `in` is 0.
template <int kUsed>
void add_backward(const CaseMatrix& matrix, int inputs, int outputs, const Feature* in,
                  Feature* out) {
  if (matrix.backward) {
    return multiply<kUsed, false>(matrix.backward, in, outputs, inputs, AddTo{out});
  }
  for (int row = 0; row < outputs; ++row) {
    if (!is_zero<kUsed>(in[row])) add_row<kUsed>(matrix, row, in[row], out);
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
