// Convolutions and dense layers, in either direction: a few pixels times a block of channels in
// registers. Every sum takes its terms in one order, whichever pixels and rows share its block.
#pragma once

#include "cpu/graph/memory.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// Each pixel needs a pointer, and past 8 those no longer fit the registers.
template <int kWidth>
constexpr int kMostSites = kBlock * kVectors / kWidth < 8 ? kBlock * kVectors / kWidth : 8;

// One pixel of one vector of rows.
struct Cursor {
  const Vector* input;
  Ends ends;
  int64_t output;
};

// The shorter side of the block stays in registers, and the longer passes by.
template <int kWidth, int kSites>
ADVMIMO_INLINE void add_term(Vector (&sums)[kSites][kWidth], const float* weights,
                             const Vector* const (&inputs)[kSites], int64_t at) {
  if constexpr (kSites <= kWidth) {
    Vector values[kSites];
    ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) values[s] = in_register(inputs[s][at]);
    ADVMIMO_UNROLL for (int c = 0; c < kWidth; ++c) {
      const Vector factor = splat<Vector>(weights[c]);
      ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) add_product(sums[s][c], factor, values[s]);
    }
  } else {
    Vector factors[kWidth];
    ADVMIMO_UNROLL for (int c = 0; c < kWidth; ++c) factors[c] = splat<Vector>(weights[c]);
    ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) {
      const Vector value = in_register(inputs[s][at]);
      ADVMIMO_UNROLL for (int c = 0; c < kWidth; ++c) add_product(sums[s][c], factors[c], value);
    }
  }
}

template <int kWidth, int kSites>
ADVMIMO_INLINE void add_own_terms(Vector (&sums)[kSites][kWidth], const float* weights,
                                  const Vector* const (&inputs)[kSites], int64_t at) {
  ADVMIMO_UNROLL for (int c = 0; c < kWidth; ++c) {
    const Vector factor = splat<Vector>(weights[c]);
    ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s)
        add_product(sums[s][c], factor, inputs[s][at + c]);
  }
}

template <int kWidth, int kSites>
__attribute__((noinline)) void multiply_sites(const Instruction& step, const Window& window,
                                              const Cursor* cursors) {
  constexpr int kClass = __builtin_ctz(kWidth);
  const bool depthwise = step.product.depthwise;
  const Vector* inputs[kSites];
  ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) inputs[s] = cursors[s].input;
  const Block* block = step.product.blocks[kClass];
  for (const Block* end = block + step.product.block_counts[kClass]; block < end; ++block) {
    Vector sums[kSites][kWidth];
    ADVMIMO_UNROLL for (int c = 0; c < kWidth; ++c) {
      const Vector bias = splat<Vector>(block->weights[c]);
      ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) sums[s][c] = bias;
    }
    for (const Run *run = window.runs, *last = run + window.run_count; run < last; ++run) {
      const float* weights = block->weights + (run->term + int64_t{1}) * kWidth;
      int64_t at = run->input + block->first_input;
      if (kWidth > 1 && depthwise) {
        add_own_terms(sums, weights, inputs, at);
        continue;
      }
      const int64_t stop = at + run->length;
      do {
        add_term(sums, weights, inputs, at);
        weights += kWidth;
      } while (++at < stop);
    }
    const int64_t first = block->first_output;
    if (cursors->ends.addend) {
      ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) {
        const Vector* addend = cursors[s].ends.addend + cursors[s].output + first;
        ADVMIMO_UNROLL for (int c = 0; c < kWidth; ++c) sums[s][c] += addend[c];
      }
    }
    with_ending(step.ending, [&](auto ending) ADVMIMO_INLINE_LAMBDA {
      const Vector leak = splat<Vector>(step.parameter);
      ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) {
        const Ends ends = cursors[s].ends;
        const int64_t at = cursors[s].output + first;
        ADVMIMO_UNROLL for (int c = 0; c < kWidth; ++c) {
          ends.finish<ending.value>(at + c, sums[s][c], leak);
        }
      }
    });
  }
}

template <int kWidth, int kSites>
ADVMIMO_INLINE void multiply_some(const Instruction& step, const Window& window,
                                  const Cursor* cursors, int count) {
  if (count == kSites) return multiply_sites<kWidth, kSites>(step, window, cursors);
  if constexpr (kSites > 1) multiply_some<kWidth, kSites - 1>(step, window, cursors, count);
}

// Other vectors of rows count as further pixels, which is all that a dense layer has.
template <int kWidth = kBlock>
void convolve(const Instruction& step, const Memory* memories, int vectors) {
  constexpr int kSites = kMostSites<kWidth>;
  const PackedProduct& product = step.product;
  for (int w = 0; w < product.window_count && product.block_counts[__builtin_ctz(kWidth)]; ++w) {
    const Window& window = product.windows[w];
    Cursor cursors[kSites];
    int count = 0;
    for (int v = 0; v < vectors; ++v) {
      const Vector* source = memories[v][step.source];
      const Ends ends = ends_of(step, memories[v]);
      for (const Site *site = window.sites, *end = site + window.site_count; site < end; ++site) {
        cursors[count] = {source + site->input, ends, site->output};
        if (++count < kSites) continue;
        multiply_sites<kWidth, kSites>(step, window, cursors);
        count = 0;
      }
    }
    multiply_some<kWidth, kSites - 1>(step, window, cursors, count);
  }
  if constexpr (kWidth > 1) convolve<kWidth / 2>(step, memories, vectors);
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
