// The product in 16-bit integers, which AVX2 multiplies two at a time. Each row has its
// own scale, so here too no lane meets another.
#pragma once

#include "cpu/kernels.h"
#include "cpu/product.h"

namespace advmimo::cpu::ADVMIMO_ISA {

#if defined(__AVX2__) && ADVMIMO_VECTOR_BYTES == 32
constexpr bool kHasCoarseProduct = true;

// Replaces the first half of `values` by pairs of 16-bit integers; `units` get what a 1 is worth.
template <int kUsed>
__attribute__((noinline)) void quantise(Feature* values, int count, Vector (&units)[kUsed]) {
  Vector largest[kUsed] = {}, gains[kUsed];
  for (int j = 0; j < count; ++j) {
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
      largest[v] = at_least(largest[v], magnitude(values[j][v]));
    }
  }
  ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
    // The floor keeps the gain finite.
    units[v] = at_least(largest[v] / kLargestCoarseValue, splat<Vector>(__FLT_MIN__));
    gains[v] = 1.0f / units[v];
  }
  for (int j = 0; j < count; j += 2) {
    const int partner = at_most(j + 1, count - 1);  // past the end, it meets a weight of 0
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
      const __m256i even = _mm256_cvtps_epi32(values[j][v] * gains[v]);
      const __m256i odd = _mm256_cvtps_epi32(values[partner][v] * gains[v]);
      values[j / 2][v] =
          bit_cast<Vector>(_mm256_blend_epi16(even, _mm256_slli_epi32(odd, 16), 0xaa));
    }
  }
}

// Like `multiply` with no bias, to about three digits. It spoils `in`.
template <int kUsed, class Finish>
__attribute__((noinline)) void multiply_coarsely(const CoarseWeights& matrix, Feature* in,
                                                 int inputs, int outputs, Finish finish) {
  using Integers = VectorOf<int32_t>::Type;
  Vector units[kUsed];
  quantise(in, inputs, units);
  const Feature* const end = in + (inputs + 1) / 2;
  const uint32_t* weights = matrix.pairs;
  const float* const weight_units = matrix.units;
  for (int64_t first = 0; first < outputs; first += kBlock) {
    Integers sums[kBlock][kUsed];
    ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) sums[b][v] = Integers{};
    }
    ADVMIMO_ROLLED for (const Feature* next = in; next < end; ++next, weights += kBlock) {
      ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
        const __m256i pair = _mm256_set1_epi32(weights[b]);
        ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
          // By hand, like `add_product`; with 12 sums, the last vector must stay in memory.
          Integers product;
          if (v < 2) {
            asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                         : "+x"(sums[b][v]), "=&x"(product)
                         : "x"(pair), "x"((*next)[v]));
          } else {
            asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                         : "+x"(sums[b][v]), "=&x"(product)
                         : "x"(pair), "m"((*next)[v]));
          }
        }
      }
    }
    ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
      const float weight_unit = weight_units[first + b];
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
        const Vector sum = in_register(bit_cast<Vector>(sums[b][v]));
        finish(first + b, v, _mm256_cvtepi32_ps(bit_cast<__m256i>(sum)) * weight_unit * units[v]);
      }
    }
  }
}
#else
constexpr bool kHasCoarseProduct = false;

template <int kUsed, class Finish>
void multiply_coarsely(const CoarseWeights&, Feature*, int, int, Finish) {}
#endif

}  // namespace advmimo::cpu::ADVMIMO_ISA
