// One row's network in float32, without the neurons and features that hardly move for that row.
#pragma once

#include <vector>

#include "cpu/arrays.h"
#include "cpu/bound/branching_job.h"
#include "cpu/bound/cases.h"

namespace advmimo::cpu {

// Nodes begin at multiples of this, since a product writes whole blocks.
constexpr int kPlaceUnit = 8;

class ReducedNetwork {
 public:
  ReducedNetwork(const BranchingJob& job, int64_t row, int block);
  ReducedNetwork(const ReducedNetwork&) = delete;

  const CaseNetwork& view() const { return view_; }
  // False if anything is past float32's range, and then there is no bound.
  bool is_finite() const { return is_finite_; }
  // The case that is the whole region, with no share for any of the goal's functions.
  const std::vector<float>& root() const { return root_; }
  // The index in the job of each feature that is left.
  const std::vector<int>& features() const { return kept_[0]; }

 private:
  // An output is centre + scale * (the number in its place, if it has one), to within `error`.
  struct Output {
    int column;  // negative if it has no place
    double centre, scale, error;
    double size;  // the most of the number in its place
  };

  // Of a neuron's terms.
  struct Sums {
    double constant = 0, constant_size = 0, error = 0, product_size = 0;
  };

  void choose_features();
  void choose_neurons(int node);
  void add_node(int node, int block);
  CaseMatrix reduce(const BranchingMatrix& source, int node, std::vector<Sums>& sums);
  void pack(CaseMatrix& matrix, int outputs, int block);
  void set_costs();

  const BranchingJob& job_;
  const int64_t row_;
  std::vector<std::vector<Output>> outputs_;
  std::vector<std::vector<int>> kept_;
  std::vector<CaseNode> nodes_;
  std::vector<std::vector<CaseMatrix>> matrices_;
  std::vector<float> constant_, margin_, root_;
  Arrays arrays_;
  int matrix_count_ = 0;
  double total_size_ = 0;
  bool is_finite_ = true;
  CaseNetwork view_{};
};

}  // namespace advmimo::cpu
