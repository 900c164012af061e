// A matrix as the sparse products read it: [panels of results][bias, then terms][panel's width].
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/arrays.h"
#include "cpu/panel_sizes.h"

namespace advmimo::cpu {

// From weight(term, result) and bias(result). Null for a matrix that those products do not take.
template <class Weight, class Bias>
const float* pack_panels(int terms, int results, int lanes, Arrays& arrays, Weight weight,
                         Bias bias) {
  const int width = kPanelVectors * lanes;
  const auto [narrow, wide] = std::minmax(terms, results);
  // Nor one whose last panel would be much of the work, and mostly padding.
  if (narrow < kFewestPanelFeatures || wide > kMostPanelFeatures ||
      4 * round_up(results, width) > 5 * results) {
    return nullptr;
  }
  // A cache line of results at a time, which suits weights that lie either way round.
  constexpr int kLine = 16;
  const int64_t size = round_up(results, width) * (terms + 1);
  float* const panels = results % width ? arrays.zeros<float>(size) : arrays.make<float>(size);
  for (int first = 0; first < results; first += kLine) {
    float* const out = panels + int64_t{first} / width * width * (terms + 1) + first % width;
    const int count = std::min(kLine, results - first);
    for (int r = 0; r < count; ++r) out[r] = bias(first + r);
    for (int term = 0; term < terms; ++term) {
      for (int r = 0; r < count; ++r) out[(term + 1) * width + r] = weight(term, first + r);
    }
  }
  flush_subnormals(panels, size);
  uint32_t too_large = 0;
  for (int64_t i = 0; i < size; ++i) too_large |= !(std::abs(panels[i]) <= kLargestPanelFactor);
  return too_large ? nullptr : panels;
}

}  // namespace advmimo::cpu
