// A relaxed graph in float32, laid out for one instruction set, and a thread's memory for it.
#pragma once

#include <vector>

#include "cpu/arrays.h"
#include "cpu/bound/network.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace advmimo::cpu {

// As Python has them, in float64: dense [outputs][inputs], or CSR.
struct GivenLink {
  int value;
  const double *weights, *shares, *bulk_weights;
  const int64_t *row_starts, *columns;
};

struct GivenNode {
  int width;
  const double *constant, *rounding_constant, *underflow;
  double bulk_constant;
  Curve curve;  // its table must outlive the packed network
  std::vector<GivenLink> links;
};

class PackedNetwork {
 public:
  PackedNetwork(int inputs, const std::vector<GivenNode>& nodes, const Kernels& kernels);

  const BoundNode& last() const { return nodes_.back(); }
  int stride_of(int value) const { return value ? nodes_[value - 1].stride : network.input_stride; }

  const Kernels& kernels;
  BoundNetwork network{};
  double multiply_adds = 0;  // of one forward pass

 private:
  int width_of(int value) const { return value ? nodes_[value - 1].width : network.inputs; }
  void add(const GivenNode& given);
  Link pack(const GivenLink& given, const BoundNode& node, bool keeps_shares);
  void count_roundings();
  float* rounded_up(const double* values, int count, int stride);
  template <class Visit>
  void for_each_entry(const GivenLink& link, int outputs, const Visit& visit) const;

  Arrays arrays_;
  std::vector<BoundNode> nodes_;
  std::vector<std::vector<Link>> links_;
};

class BoundMemory {
 public:
  BoundMemory(const PackedNetwork& packed, int most_symbols, Watch& watch);
  BoundMemory(const BoundMemory&) = delete;

  ValueState& input() { return values_.front(); }
  const ValueState& output() const { return values_.back(); }

  BoundState state{};

 private:
  Arrays arrays_;
  std::vector<ValueState> values_;
};

}  // namespace advmimo::cpu
