// The product of packed weights and a tile, a block of outputs at a time in registers. Every sum
// takes its terms in the same order, whatever kUsed, the number of vectors that hold rows.
#pragma once

#include "cpu/vector.h"

namespace advmimo::cpu::ADVMIMO_ISA {

constexpr int kTermsAtOnce = 4;

template <bool kBiased, int kUsed>
ADVMIMO_INLINE void begin_sums(Vector (&sums)[kBlock][kUsed], const float* biases) {
  ADVMIMO_UNROLL for (int b = 0; b < kBlock; ++b) {
    const Vector bias = kBiased ? splat<Vector>(biases[b]) : Vector{};
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) sums[b][v] = bias;
  }
}

// Adds one input's term to the sums of the outputs [kFrom, kTo) of a block.
template <int kFrom, int kTo, int kUsed>
ADVMIMO_INLINE void add_term(Vector (&sums)[kBlock][kUsed], const float* weights,
                             const Feature& in) {
  Vector values[kUsed];
  ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) values[v] = in_register(in[v]);
  ADVMIMO_UNROLL for (int b = kFrom; b < kTo; ++b) {
    const Vector factor = splat<Vector>(weights[b]);
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) add_product(sums[b][v], factor, values[v]);
  }
}

template <int kFrom, int kTo, int kTerms, int kUsed>
ADVMIMO_INLINE void add_terms(Vector (&sums)[kBlock][kUsed], const float* weights,
                              const Feature* in) {
  ADVMIMO_UNROLL for (int k = 0; k < kTerms; ++k) {
    add_term<kFrom, kTo>(sums, weights + k * kBlock, in[k]);
  }
}

template <int kFrom, int kTo, int kUsed, class Finish>
ADVMIMO_INLINE void finish_sums(const Vector (&sums)[kBlock][kUsed], int64_t first,
                                const Finish& finish) {
  ADVMIMO_UNROLL for (int b = kFrom; b < kTo; ++b) {
    ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) finish(first + b, v, sums[b][v]);
  }
}

// The halves of a block take the last kTail terms in turn, so that the stores of one overlap the
// arithmetic of the other; all at once, they stall the processor. Inlined, it would spill.
template <int kUsed, bool kBiased, int kTail, class Finish>
__attribute__((noinline)) void multiply_blocks(const float* weights, const Feature* in, int inputs,
                                               int outputs, Finish finish) {
  const Feature* const tail = in + inputs - kTail;
  const Feature* const odd_end = in + (inputs - kTail) % kTermsAtOnce;
  for (int64_t first = 0; first < outputs; first += kBlock) {
    Vector sums[kBlock][kUsed];
    begin_sums<kBiased>(sums, weights);
    weights += kBiased * kBlock;
    const Feature* next = in;
    ADVMIMO_ROLLED for (; next < odd_end; ++next, weights += kBlock) {
      add_term<0, kBlock>(sums, weights, *next);
    }
    ADVMIMO_ROLLED for (; next < tail; next += kTermsAtOnce, weights += kTermsAtOnce * kBlock) {
      add_terms<0, kBlock, kTermsAtOnce>(sums, weights, next);
    }
    add_terms<0, kBlock / 2, kTail>(sums, weights, tail);
    finish_sums<0, kBlock / 2>(sums, first, finish);
    add_terms<kBlock / 2, kBlock, kTail>(sums, weights, tail);
    finish_sums<kBlock / 2, kBlock>(sums, first, finish);
    weights += kTail * kBlock;
  }
}

// One vector of rows has too few sums in a block to hide their latency, so this takes two blocks.
template <bool kBiased, class Finish>
__attribute__((noinline)) void multiply_narrow(const float* weights, const Feature* in, int inputs,
                                               int outputs, Finish finish) {
  const int64_t block_size = (int64_t{inputs} + kBiased) * kBlock;
  for (int64_t first = 0; first < outputs; first += 2 * kBlock, weights += 2 * block_size) {
    // An odd last block is its own partner.
    const int64_t second = first + kBlock < outputs ? first + kBlock : first;
    const float* const other = second > first ? weights + block_size : weights;
    Vector sums[kBlock][1], other_sums[kBlock][1];
    begin_sums<kBiased>(sums, weights);
    begin_sums<kBiased>(other_sums, other);
    for (int64_t k = 0; k < inputs; ++k) {
      add_term<0, kBlock>(sums, weights + (k + kBiased) * kBlock, in[k]);
      add_term<0, kBlock>(other_sums, other + (k + kBiased) * kBlock, in[k]);
    }
    finish_sums<0, kBlock>(sums, first, finish);
    if (second > first) finish_sums<0, kBlock>(other_sums, second, finish);
  }
}

// Calls finish(output, v, sum) for each output, and for the padding up to a whole block.
template <int kUsed, bool kBiased, class Finish>
ADVMIMO_INLINE void multiply(const float* weights, const Feature* in, int inputs, int outputs,
                             Finish finish) {
  if constexpr (kUsed == 1 && kBlock < 8) {
    multiply_narrow<kBiased>(weights, in, inputs, outputs, finish);
  } else if (kUsed == kVectors && inputs >= kTermsAtOnce) {
    multiply_blocks<kVectors, kBiased, kTermsAtOnce>(weights, in, inputs, outputs, finish);
  } else {
    multiply_blocks<kUsed, kBiased, 0>(weights, in, inputs, outputs, finish);
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
