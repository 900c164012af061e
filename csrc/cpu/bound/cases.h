// The search that cuts a row's region into cases: what its portable part hands to its kernel.
//
// A case is an interval for each feature and each neuron. All numbers of a row's network lie side
// by side, and a number's index among them is its "place".
#pragma once

#include <cstdint>

#include "cpu/bound/curve.h"

namespace advmimo::cpu {

struct CaseMatrix {
  int input;  // the node that it reads
  // By rows, compressed.
  const int64_t* starts;
  const int32_t* columns;
  const float* weights;
  const float *forward, *backward;  // as in PackedLayer, or null if it is sparse
};

// z = (its matrices times their inputs) + constant + e, and its output is the curve of z.
struct CaseNode {
  int first, width;  // its places; `first` is a multiple of every block
  const Curve* curve;
  const CaseMatrix* matrices;
  int matrix_count;
  // The work of a backward pass from one of its neurons, as a share of that from the goal.
  float cost;
};

// One row's network. Node 0 is the features, and the last node is the goal's functions.
struct CaseNetwork {
  const CaseNode* nodes;
  int node_count, places;
  // [places] each. The margin covers e, and what float32 loses in a backward product.
  const float *constant, *margin;
  float underflow;  // the most that a whole pass can lose to it
  bool has_ball;    // the features' L2 norm is at most 1
  bool needs_all;   // as in certify/goals.py
};

// A case is [kCaseFields][places].
enum CaseField {
  kLow,
  kHigh,
  kShiftBelow,  // of a line's slope from its first choice, in ranges of the curve's slopes
  kShiftAbove,
  kMultiplier,  // a cut neuron's beta; at the goal, the functions' shares, which add up to 1
  kIsCut,
  kCaseFields,
};

struct Cut {
  int place;  // negative if no cut can help
  float at;
};

struct CaseOutcome {
  float limit;  // of the goal; -inf if the case holds no point, and +inf if there is none
  Cut cut;
  float score;           // about the goal's, at the case's worst point
  bool features_matter;  // a cut of one is at least nearly as good as any
};

// For each place, a thread needs this many numbers a lane besides the cases themselves.
constexpr int kCaseScratchFields = 22;

// Cases of one row, one to a lane.
struct CaseTile {
  const CaseNetwork* network;
  int count;
  float threshold;  // about the limit that would do
  bool is_root;
  bool is_thorough;  // it bounds many inner intervals again, and not just a few
  float* cases;      // [kCaseFields][places][tile rows], tightened and tuned in place
  float* scratch;    // [kCaseScratchFields][places][tile rows]
  bool* reached;     // [node_count], all false between passes
  CaseOutcome* outcomes;
  float* points;                     // [features][tile rows]: each case's worst
  bool (*cancelled)(void* context);  // if so, the outcomes are sound but less tight
  void* context;
};

}  // namespace advmimo::cpu
