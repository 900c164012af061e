// One case of the search over the input: its bound, what that leaves of its box, and its halves.
#pragma once

#include <random>
#include <vector>

#include "cpu/bound/rows.h"

namespace advmimo::cpu {

struct InputCase {
  std::vector<double> low, high;  // of the features that move
  std::vector<double> mixture;    // the convex combination of the functions that served it last
  double limit;                   // nothing in it scores higher

  bool operator<(const InputCase& other) const { return limit < other.limit; }
};

// What does not change during a row's search.
struct SearchedRow {
  int64_t index;
  std::vector<int> moving;
  double threshold;
};

// What a row's search has settled.
struct Tally {
  double limit = -INFINITY;   // of all that is no longer in an open case
  double score = -INFINITY;   // the highest that a point has reached
  std::vector<double> point;  // its moving features
  bool is_broken = false;
  int64_t cases = 0, stuck = 0;

  void add(const Tally& other);
};

// An affine function of the moving features that is above a function of the goal, or a mixture.
struct Plane {
  std::vector<double> slopes, mixture, blame;
  double constant;
  double terms;  // the sum of its terms' sizes, from which float64's rounding is allowed for
};

class CaseWorker {
 public:
  CaseWorker(const PackedNetwork& packed, const RowRegions& regions, const GoalRows& goal,
             int most_symbols, Watch& watch);

  // Bounds the case, and tries points in it. If that does not settle it, the case becomes the more
  // promising half of what is left, `other` becomes the rest, and the result is true.
  // `known` holds the intervals, low and then high, of a case that contains it; or is null.
  bool examine(const SearchedRow& row, InputCase& open, InputCase& other, const float* known,
               Tally& tally);
  // Those of the case that was examined last.
  void copy_intervals(float* intervals) const;

 private:
  bool shrink_to_ball();
  bool find_planes(const float* known);
  void lean_on_ball(Plane& plane) const;
  void mix();
  double peak(const Plane& plane) const;
  bool clip(const Plane& plane, InputCase& box, Tally& tally) const;
  bool clip_case(Tally& tally);
  void try_points(const Plane& plane, Tally& tally);
  void pull_into_ball(std::vector<double>& point) const;
  int feature_to_cut(const Plane& plane) const;
  double from_ball_centre(int k, double x) const;

  const PackedNetwork& packed_;
  const RowRegions& regions_;
  const GoalRows& goal_;
  BoundMemory memory_;
  std::minstd_rand random_;

  const SearchedRow* row_ = nullptr;
  InputCase* case_ = nullptr;
  InputRegion root_{};
  int moving_ = 0;
  std::vector<Plane> planes_;  // of each function, and then of the mixture if there is one
  Plane mixed_;
  std::vector<double> centre_, radius_, weights_, slopes_, constants_, limits_, blame_, point_;
  InputCase part_, hull_;
};

}  // namespace advmimo::cpu
