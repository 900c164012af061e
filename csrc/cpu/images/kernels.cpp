// A convolution and its weights' gradient, compiled once for each instruction set.
#include "cpu/images/job.h"
#include "cpu/vector.h"

namespace advmimo::cpu::images {
namespace {

using namespace ADVMIMO_ISA;

// In registers: a block of channels times some sites, or some terms.
constexpr int kSums = 12;

ADVMIMO_INLINE Vector load(const float* from) {
  Vector values;
  __builtin_memcpy(&values, from, sizeof(values));
  return in_register(values);
}

// The other lanes are 0.
ADVMIMO_INLINE Vector load(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Vector values{};
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane];
  return values;
}

ADVMIMO_INLINE void store(Vector values, float* to, int64_t count) {
  if (count >= kLanes) {
    __builtin_memcpy(to, &values, sizeof(values));
  } else {
    for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
  }
}

float total(Vector values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// results[c][i] = the sum over k < count of channel(k, c) * the vector at inputs[i] + offset(k).
// The shorter side of the block stays in registers. Inlined, it would spill.
template <int kChannels, int kInputs, class Channel, class Offset>
__attribute__((noinline)) void multiply(int64_t count, Channel channel,
                                        const float* const (&inputs)[kInputs], Offset offset,
                                        Vector (&results)[kChannels][kInputs]) {
  Vector sums[kChannels][kInputs];
  ADVMIMO_UNROLL for (int c = 0; c < kChannels; ++c) {
    ADVMIMO_UNROLL for (int i = 0; i < kInputs; ++i) sums[c][i] = Vector{};
  }
  int64_t k = 0;
  do {
    const int64_t at = offset(k);
    if constexpr (kInputs < kChannels) {
      Vector values[kInputs];
      ADVMIMO_UNROLL for (int i = 0; i < kInputs; ++i) values[i] = load(inputs[i] + at);
      ADVMIMO_UNROLL for (int c = 0; c < kChannels; ++c) {
        const Vector factor = channel(k, c);
        ADVMIMO_UNROLL for (int i = 0; i < kInputs; ++i) add_product(sums[c][i], factor, values[i]);
      }
    } else {
      Vector factors[kChannels];
      ADVMIMO_UNROLL for (int c = 0; c < kChannels; ++c) factors[c] = channel(k, c);
      ADVMIMO_UNROLL for (int i = 0; i < kInputs; ++i) {
        const Vector value = load(inputs[i] + at);
        ADVMIMO_UNROLL for (int c = 0; c < kChannels; ++c)
            add_product(sums[c][i], factors[c], value);
      }
    }
  } while (++k < count);
  ADVMIMO_UNROLL for (int c = 0; c < kChannels; ++c) {
    ADVMIMO_UNROLL for (int i = 0; i < kInputs; ++i) results[c][i] = in_register(sums[c][i]);
  }
}

void pad(const Layout& layout, const float* x, int64_t rows, float* padded) {
  const int64_t width = layout.width, whole = width - width % kLanes;
  for (int64_t plane = 0; plane < rows * layout.inputs; ++plane) {
    float* line = padded + plane * layout.plane + layout.origin;
    for (int64_t y = 0; y < layout.height; ++y, x += width, line += layout.line) {
      for (int64_t i = 0; i < whole; i += kLanes) store(load(x + i), line + i, kLanes);
      for (int64_t i = whole; i < width; ++i) line[i] = x[i];
    }
  }
}

// In both products a block that passes the end repeats the last site, term or channel.
template <int kChannels>
void convolve_blocks(const Layout& layout, const float* padded, int64_t site_count,
                     const float* packed, float* outputs) {
  constexpr int kSites = kSums / kChannels;
  for (int64_t site = 0; site < site_count; site += kSites) {
    const Site* sites[kSites];
    const float* inputs[kSites];
    ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) {
      sites[s] = layout.sites + at_most(site + s, site_count - 1);
      inputs[s] = padded + sites[s]->input;
    }
    const float* weights = packed;
    for (int64_t first = 0; first < layout.outputs; first += kChannels) {
      Vector sums[kChannels][kSites];
      multiply(
          layout.term_count,
          [=](int64_t term, int c) { return splat<Vector>(weights[(term + 1) * kChannels + c]); },
          inputs, [terms = layout.terms](int64_t term) { return terms[term]; }, sums);
      for (int c = 0; c < kChannels && first + c < layout.outputs; ++c) {
        float* const plane = outputs + (first + c) * layout.output_plane;
        ADVMIMO_UNROLL for (int s = 0; s < kSites; ++s) {
          store(sums[c][s] + weights[c], plane + sites[s]->output, sites[s]->pixels);
        }
      }
      weights += (layout.term_count + 1) * kChannels;
    }
  }
}

void convolve(const Layout& layout, const float* padded, int64_t rows, const float* weights,
              float* outputs) {
  const auto blocks = layout.block == 2 ? convolve_blocks<2> : convolve_blocks<4>;
  blocks(layout, padded, rows * layout.sites_in_row, weights, outputs);
}

template <int kChannels>
void add_block_gradients(const Layout& layout, const float* padded, int64_t site_count,
                         const float* output_gradient, Vector* behind, float* totals) {
  constexpr int kTerms = kSums / kChannels;
  const int64_t terms = layout.term_count;
  for (int64_t first = 0; first < layout.outputs; first += kChannels) {
    const int64_t channels = at_most<int64_t>(kChannels, layout.outputs - first);
    for (int c = 0; c < kChannels; ++c) {
      const int64_t channel = first + at_most<int64_t>(c, channels - 1);
      const float* const plane = output_gradient + channel * layout.output_plane;
      Vector sum{};
      for (int64_t s = 0; s < site_count; ++s) {
        const Site& site = layout.sites[s];
        sum += behind[s * kChannels + c] = load(plane + site.output, site.pixels);
      }
      if (c < channels) totals[channel * (terms + 1) + terms] += total(sum);
    }
    for (int64_t term = 0; term < terms; term += kTerms) {
      const float* inputs[kTerms];
      ADVMIMO_UNROLL for (int t = 0; t < kTerms; ++t) {
        inputs[t] = padded + layout.terms[at_most(term + t, terms - 1)];
      }
      Vector sums[kChannels][kTerms];
      multiply(
          site_count, [=](int64_t s, int c) { return in_register(behind[s * kChannels + c]); },
          inputs, [sites = layout.sites](int64_t s) { return sites[s].input; }, sums);
      for (int c = 0; c < channels; ++c) {
        for (int t = 0; t < kTerms && term + t < terms; ++t) {
          totals[(first + c) * (terms + 1) + term + t] += total(sums[c][t]);
        }
      }
    }
  }
}

void add_gradients(const Layout& layout, const float* padded, int64_t rows,
                   const float* output_gradient, float* spare, float* sums) {
  const auto blocks = layout.block == 2 ? add_block_gradients<2> : add_block_gradients<4>;
  blocks(layout, padded, rows * layout.sites_in_row, output_gradient,
         reinterpret_cast<Vector*>(spare), sums);
}

}  // namespace

const Kernels ADVMIMO_KERNELS = {kLanes, pad, convolve, add_gradients};

}  // namespace advmimo::cpu::images
