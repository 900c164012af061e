// Products that skip what a ReLU has made zero. They take the other terms in the order of the
// plain product, and so give its sums: which of them runs changes no row's result. Each declines,
// by returning false, a tile on which the plain product is faster. Weights are as in panels.h.
#pragma once

#include "cpu/panel_sizes.h"
#include "cpu/transpose.h"

namespace advmimo::cpu::ADVMIMO_ISA {

constexpr int kPanel = kPanelVectors * kLanes;
// The inputs whose weights in one panel stay in the first cache while all rows pass by.
constexpr int kBand = 64;
// A term costs more here, since it needs a load of its own. On AVX2 the products draw level at
// 0.65. With 16 lanes a band fills the first cache, so there is more to spare.
constexpr float kMostShareOfTerms = kLanes < 16 ? 0.55f : 0.3f;
// Of the next band, so that a tile's rows fetch all of it between them.
constexpr int kLineBytes = 64, kLinesAhead = kBand * kPanel * 4 / kLineBytes / kTileRows + 1;

// Feature k of the vector of rows v is at starts[v][k * stride].
struct Columns {
  const Vector* starts[kVectors];
  int stride, vectors;
};

// For each band of inputs and each row, a bit for each input that is not zero.
class NonZeros {
 public:
  NonZeros(const Columns& in, int inputs) : all_(int64_t{inputs} * in.vectors * kLanes) {
    using Bits = Lanes<Vector>::Bits;
    Bits counts{};
    for (int first = 0; first < inputs; first += kBand) {
      for (int v = 0; v < in.vectors; ++v) {
        Bits halves[2] = {};
        for (int half = 0; half < 2; ++half) {
          const int begin = first + half * kBand / 2;
          for (int64_t k = at_most(begin + kBand / 2, inputs) - 1; k >= begin; --k) {
            const Bits is_set = bit_cast<Bits>(in.starts[v][k * in.stride] != Vector{});
            halves[half] = halves[half] + halves[half] - is_set;
            counts -= is_set;
          }
        }
        for (int lane = 0; lane < kLanes; ++lane) {
          bits_[first / kBand][v * kLanes + lane] = halves[0][lane] | uint64_t{halves[1][lane]}
                                                                          << kBand / 2;
        }
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) count_ += counts[lane];
  }

  bool are_few() const { return count_ < kMostShareOfTerms * all_; }
  const uint64_t* of_band(int first) const { return bits_[first / kBand]; }

 private:
  uint64_t bits_[kMostPanelFeatures / kBand][kTileRows];
  int64_t count_ = 0;
  const int64_t all_;
};

// Each row's sums for one panel, whose outputs lie along the lanes.
__attribute__((noinline)) inline void sum_panel(const Vector* panel, const Columns& in, int inputs,
                                                const NonZeros& non_zeros,
                                                Vector (*rows)[kPanelVectors]) {
  for (int first = 0; first < inputs; first += kBand) {
    const Vector* const weights = panel + (first + int64_t{1}) * kPanelVectors;
    const char* const ahead = reinterpret_cast<const char*>(weights + kBand * kPanelVectors);
    const uint64_t* const bits = non_zeros.of_band(first);
    const int64_t stride = int64_t{in.stride} * kLanes;
    for (int row = 0; row < in.vectors * kLanes; ++row) {
      const float* const values =
          reinterpret_cast<const float*>(in.starts[row / kLanes]) + first * stride + row % kLanes;
      const Vector* const before = first ? rows[row] : panel;
      Vector sums[kPanelVectors];
      ADVMIMO_UNROLL for (int p = 0; p < kPanelVectors; ++p) sums[p] = before[p];
      _Pragma("GCC unroll 16") for (int line = 0; line < kLinesAhead; ++line) {
        __builtin_prefetch(ahead + (row * kLinesAhead + line) * kLineBytes);
      }
      for (uint64_t left = bits[row]; left; left &= left - 1) {
        const int64_t k = __builtin_ctzll(left);
        const Vector value = splat<Vector>(values[k * stride]);
        ADVMIMO_UNROLL for (int p = 0; p < kPanelVectors; ++p) {
          sums[p] = multiply_add(weights[k * kPanelVectors + p], value, sums[p]);
        }
      }
      ADVMIMO_UNROLL for (int p = 0; p < kPanelVectors; ++p) rows[row][p] = sums[p];
    }
  }
}

// Calls finish(output, v, sum) with each element of W in + bias, a row at a time.
template <class Finish>
__attribute__((noinline)) bool multiply_sparse_inputs(const float* panels, const Columns& in,
                                                      int inputs, int outputs, Finish finish) {
  const NonZeros non_zeros(in, inputs);
  if (!non_zeros.are_few()) return false;
  const Vector* panel = reinterpret_cast<const Vector*>(panels);
  for (int first = 0; first < outputs; first += kPanel, panel += (inputs + 1) * kPanelVectors) {
    Vector rows[kTileRows][kPanelVectors];
    sum_panel(panel, in, inputs, non_zeros, rows);
    for (int p = 0, at = first; p < kPanelVectors && at < outputs; ++p, at += kLanes) {
      for (int v = 0; v < in.vectors; ++v) {
        Vector square[kLanes];
        ADVMIMO_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = rows[v * kLanes + r][p];
        transpose(square);
        ADVMIMO_UNROLL for (int c = 0; c < kLanes; ++c) {
          if (at + c < outputs) finish(at + c, v, square[c]);
        }
      }
    }
  }
  return true;
}

constexpr int kLiveAtOnce = 8;

// The transposed way through the panels: sums[b] is over all outputs, for the input live[b].
__attribute__((noinline)) inline void sum_live(const float* panels, const Vector* in, int stride,
                                               int inputs, int outputs, const uint16_t* live,
                                               Vector (&results)[kLiveAtOnce]) {
  Vector sums[kLiveAtOnce] = {};
  for (int first = 0; first < outputs; first += kPanel, panels += (inputs + 1) * kPanel) {
    const float* weights[kLiveAtOnce];
    ADVMIMO_UNROLL for (int b = 0; b < kLiveAtOnce; ++b) weights[b] =
        panels + (live[b] + 1) * kPanel;
    const int64_t count = at_most(outputs - first, kPanel);
    for (int64_t j = 0; j < count; ++j, in += stride) {
      const Vector value = in_register(*in);
      ADVMIMO_UNROLL for (int b = 0; b < kLiveAtOnce; ++b) {
        add_product(sums[b], splat<Vector>(weights[b][j]), value);
      }
    }
  }
  ADVMIMO_UNROLL for (int b = 0; b < kLiveAtOnce; ++b) results[b] = sums[b];
}

inline bool cannot_overflow(const Columns& in, int count) {
  auto fits = Vector{} == Vector{};
  for (int v = 0; v < in.vectors; ++v) {
    for (int64_t k = 0; k < count; ++k) {
      fits &= magnitude(in.starts[v][k * in.stride]) <= splat<Vector>(kLargestPanelFactor);
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!fits[lane]) return false;
  }
  return true;
}

// Calls finish(input, v, sum) with each element of W^T in for which is_live(input, v). The ReLU of
// any other is off in all rows of the vector, and a sum of 0 does as well as any that is finite.
template <class IsLive, class Finish>
__attribute__((noinline)) bool pull_back_to_live(const float* panels, const Columns& in, int inputs,
                                                 int outputs, IsLive is_live, Finish finish) {
  uint16_t live[kVectors][kMostPanelFeatures + kLiveAtOnce];
  int counts[kVectors], total = 0;
  for (int v = 0; v < in.vectors; ++v) {
    int count = 0;
    for (int i = 0; i < inputs; ++i) {
      live[v][count] = static_cast<uint16_t>(i);
      count += is_live(i, v);
    }
    for (int b = 0; b < kLiveAtOnce; ++b) live[v][count + b] = 0;
    total += counts[v] = count;
  }
  if (total >= kMostShareOfTerms * inputs * in.vectors || !cannot_overflow(in, outputs))
    return false;
  for (int v = 0; v < in.vectors; ++v) {
    for (int i = 0; i < inputs; ++i) finish(i, v, Vector{});
    for (int done = 0; done < counts[v]; done += kLiveAtOnce) {
      Vector sums[kLiveAtOnce];
      sum_live(panels, in.starts[v], in.stride, inputs, outputs, live[v] + done, sums);
      for (int b = 0; b < at_most(counts[v] - done, kLiveAtOnce); ++b) {
        finish(live[v][done + b], v, sums[b]);
      }
    }
  }
  return true;
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
