// Products that skip the zeros which a ReLU leaves in values and deltas; a trained network's are
// mostly zeros. The other terms keep their order, so with finite operands the sums are the dense
// product's, bit for bit.
#pragma once

#include "common/activations.h"
#include "cpu/training/panels.h"

namespace advmimo::cpu::ADVMIMO_ISA::train {

// One list of terms serves so many panels at once, whose sums fill 8 registers.
constexpr int kGroupPanels = 4;
// A term that is kept costs about twice a dense one.
constexpr double kMostDensity = 0.38;
constexpr int kLeastTerms = 32, kListedTerms = 6144, kMostLists = 256;

ADVMIMO_INLINE bool leaves_zeros(const Layer& layer) {
  return layer.activation == Known<activation_number("relu")>::kind;
}

// Among the first `count` rows of a panel. By their bits, as `Lists` tells them.
inline int count_nonzeros(const Panel* rows, int count) {
  VectorOf<int32_t>::Type found{};
  for (int row = 0; row < count; ++row) {
    for (const Vector& half : rows[row].half)
      found -= bit_cast<Lanes<Vector>::Bits>(half) << 1 != 0;
  }
  int total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += found[lane];
  return total;
}

// The nonzero terms of some sums, a list for each.
class Lists {
 public:
  Lists() { starts_[0] = 0; }

  int count() const { return count_; }
  bool has_room_for(int terms) const {
    return count_ < kMostLists && starts_[count_] + terms <= kListedTerms;
  }

  // Adds a list of the numbers at first[k / kPanel * panel_step + k % kPanel * kStep].
  template <int kStep>
  void add(const float* first, int64_t panel_step, int terms) {
    int64_t next = starts_[count_];
    const auto take = [&](uint32_t k, const float* at) {
      const uint32_t bits = bit_cast<uint32_t>(*at);
      offsets_[next] = k * sizeof(Panel);
      bits_[next] = bits;
      next += bits << 1 != 0;
    };
    int k = 0;
    for (; k + kPanel <= terms; k += kPanel, first += panel_step) {
#if defined(__AVX512F__) && ADVMIMO_VECTOR_BYTES == 64
      if constexpr (kStep == 1) {
        next = take_vector(next, k, first);
        next = take_vector(next, k + kLanes, first + kLanes);
        continue;
      }
#endif
      for (int j = 0; j < kPanel; ++j) take(k + j, first + j * kStep);
    }
    for (; k < terms; ++k, first += kStep) take(k, first);
    starts_[++count_] = static_cast<int>(next);
  }

  // sums[p] += the sum over a list's terms k of their value times panels[p * stride + k].
  ADVMIMO_INLINE void multiply(int list, const Panel* panels, int64_t stride,
                               Panel (&sums)[kGroupPanels]) const {
    Vector own[kGroupPanels][2];
    const char* bases[kGroupPanels];
    ADVMIMO_UNROLL for (int p = 0; p < kGroupPanels; ++p) {
      bases[p] = reinterpret_cast<const char*>(panels + p * stride);
      own[p][0] = sums[p].half[0];
      own[p][1] = sums[p].half[1];
    }
    for (int64_t term = starts_[list], end = starts_[list + 1]; term < end; ++term) {
      const Vector value = splat<Vector>(bit_cast<float>(bits_[term]));
      ADVMIMO_UNROLL for (int p = 0; p < kGroupPanels; ++p) {
        const Panel& other = *reinterpret_cast<const Panel*>(bases[p] + offsets_[term]);
        own[p][0] = multiply_add(value, other.half[0], own[p][0]);
        own[p][1] = multiply_add(value, other.half[1], own[p][1]);
      }
    }
    ADVMIMO_UNROLL for (int p = 0; p < kGroupPanels; ++p) put(sums[p], {{own[p][0], own[p][1]}});
  }

 private:
#if defined(__AVX512F__) && ADVMIMO_VECTOR_BYTES == 64
  // Terms k to k + 15 at once. It writes 16 places, as many as they could fill.
  ADVMIMO_INLINE int64_t take_vector(int64_t next, uint32_t k, const float* at) {
    const Lanes<Vector>::Bits lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const __m512i offsets = bit_cast<__m512i>((lanes + k) * uint32_t{sizeof(Panel)});
    const __m512i bits = _mm512_loadu_si512(at);
    const __mmask16 kept = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(INT32_MAX));
    _mm512_storeu_si512(offsets_ + next, _mm512_maskz_compress_epi32(kept, offsets));
    _mm512_storeu_si512(bits_ + next, _mm512_maskz_compress_epi32(kept, bits));
    return next + __builtin_popcount(kept);
  }
#endif

  uint32_t offsets_[kListedTerms];  // in bytes along a panel
  uint32_t bits_[kListedTerms];     // of the terms' values
  int starts_[kMostLists + 1];
  int count_ = 0;
};

// Judged by a tile's first rows.
inline bool is_sparse(const Product& product, Range rows) {
  if (product.terms < kLeastTerms || product.terms > kListedTerms / 4) return false;
  const int sample = static_cast<int>(at_most<int64_t>(rows.end - rows.first, 8));
  int found = 0;
  for (int panel = 0; panel < product.terms / kPanel; ++panel) {
    found += count_nonzeros(product.in + panel * product.panel_stride + rows.first, sample);
  }
  return found < kMostDensity * sample * product.terms;
}

// The hardware does not fetch ahead of reads that skip, so each of `shares` turns fetches a part.
ADVMIMO_INLINE void fetch_share(const Panel* panels, int count, int share, int shares) {
  const char* const bytes = reinterpret_cast<const char*>(panels);
  const int lines = count * static_cast<int>(sizeof(Panel)) / 64, each = lines / shares + 1;
  for (int line = share * each; line < at_most((share + 1) * each, lines); ++line) {
    __builtin_prefetch(bytes + line * 64, 0, 2);
  }
}

// Does product_of(layer, panel) for the panels from 0 that make whole groups, if its input is
// sparse. Returns how many it has done.
inline int64_t multiply_sparsely(Product (*product_of)(const Layer*, int64_t), const Layer* layer,
                                 Range rows, int64_t panels) {
  const Product first = product_of(layer, 0);
  panels -= panels % kGroupPanels;
  if (!panels || !is_sparse(first, rows)) return 0;
  const int group_size = kGroupPanels * first.terms;
  for (int64_t row = rows.first; row < rows.end;) {
    Lists lists;
    while (row + lists.count() < rows.end && lists.has_room_for(first.terms)) {
      fetch_share(first.weights, group_size, lists.count(), static_cast<int>(rows.end - row));
      lists.add<1>(first.in[row + lists.count()].numbers(), first.panel_stride * kPanel,
                   first.terms);
    }
    for (int64_t panel = 0; panel < panels; panel += kGroupPanels) {
      const Product group[kGroupPanels] = {product_of(layer, panel), product_of(layer, panel + 1),
                                           product_of(layer, panel + 2),
                                           product_of(layer, panel + 3)};
      const int upcoming = panel + kGroupPanels < panels ? group_size : 0;
      for (int list = 0; list < lists.count(); ++list) {
        fetch_share(group->weights + group_size, upcoming, list, lists.count());
        Panel sums[kGroupPanels];
        ADVMIMO_UNROLL for (int p = 0; p < kGroupPanels; ++p) {
          __builtin_prefetch(group[p].out + row + list, 1);
          put(sums[p], group[p].start);
        }
        lists.multiply(list, group->weights, first.terms, sums);
        ADVMIMO_UNROLL for (int p = 0; p < kGroupPanels; ++p) {
          Panel& out = group[p].out[row + list];
          put(out, first.scales_out ? out * sums[p] : sums[p]);
        }
      }
    }
    row += lists.count();
  }
  return panels;
}

}  // namespace advmimo::cpu::ADVMIMO_ISA::train
