// The search that halves the input's box, for rows in which few features move.
// Its twin is in certify/input_search.py.
#pragma once

#include "cpu/bound/rows.h"

namespace advmimo::cpu {

struct InputSearchJob {
  RowRegions regions;  // at most kMostSymbols features move in a row
  GoalRows goal;
  const double* thresholds;  // [rows]
  double seconds;
  double* limits;  // [rows]: those known before, which it lowers
  double* points;  // [rows][inputs]: it overwrites the moving features with the worst that it met
  int64_t* cases;  // [rows]: how many it bounded
};

// False if it was interrupted. `interrupted` is called on the calling thread only.
bool search_inputs(const PackedNetwork& packed, const InputSearchJob& job, int threads,
                   const std::function<bool()>& interrupted);

}  // namespace advmimo::cpu
