// What the sparse products, and the packing of their weights, agree on.
#pragma once

namespace advmimo::cpu {

// A panel is this many vectors of outputs wide: one row's sums in registers.
constexpr int kPanelVectors = 8;
// A narrower layer gains nothing, and a wider one's lists would not fit the stack.
constexpr int kFewestPanelFeatures = 64, kMostPanelFeatures = 4096;
// No sum of products of such factors overflows.
constexpr float kLargestPanelFactor = 0x1p50f;

}  // namespace advmimo::cpu
