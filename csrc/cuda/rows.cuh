// A block's tile of rows: where their arrays lie, and how the threads share them out.
//
// A region, Box or Ball, adds where the rows may stand, and has these:
//
//   load()                                takes each row's limits, and puts it at its start
//   is_free(row, feature)                 whether there is room to move
//   change_start(row, team, moves, back)  if it `moves`, to the spare start or `back` to its own
//   prepare_step()                        before the barrier that tells which rows are frozen
//   step(scale)                           moves the others, by that entry of the schedule
//   write_kept_rows()                     makes where they stand their result
#pragma once

#include "cuda/block.cuh"
#include "cuda/plan.h"

namespace advmimo::cuda {

template <int kRows>
class Rows {
 public:
  ADVMIMO_INLINE Rows(const Launch& launch, int group, int64_t first_row)
      : launch(launch), search(launch.search), group_index(group), first_row(first_row) {}

  // Sums over a row's features are by a team of this size in every tiling, so that their order,
  // and a row's result, does not depend on how many rows there are.
  static constexpr int kTeam = 8;
  static_assert(kRows * kTeam % kWarp == 0);

  ADVMIMO_INLINE const Group& group() const { return launch.groups[group_index]; }
  static ADVMIMO_INLINE float* shared() { return static_cast<float*>(shared_memory()); }

  ADVMIMO_INLINE float* at(Place place) const {
    const int64_t own_scratch = int64_t{blockIdx.x} * launch.layout.scratch_floats;
    return (place.on_chip ? shared() : launch.scratch + own_scratch) + place.offset;
  }

  // These are [features][kRows], and there is a momentum only if the search has one.
  ADVMIMO_INLINE float* x() const { return at(launch.layout.iterate); }
  ADVMIMO_INLINE float* gradient() const { return x() + array_size(); }
  ADVMIMO_INLINE float* momentum() const {
    return x() + (2 + region_floats(launch.norm)) * array_size();
  }
  // The region's own arrays.
  ADVMIMO_INLINE float* region() const { return x() + 2 * array_size(); }
  ADVMIMO_INLINE int array_size() const { return padded(search.width) * kRows; }

  ADVMIMO_INLINE float* values(int layer) const {
    return shared() + launch.layout.values[layer & 1];
  }

  ADVMIMO_INLINE RowState<kRows>& state() const {
    return *reinterpret_cast<RowState<kRows>*>(shared() + launch.layout.row_state);
  }

  // A ragged tile is filled up with copies of the last row.
  ADVMIMO_INLINE int64_t source_row(int row) const {
    return at_most(first_row + row, search.rows - 1);
  }

  ADVMIMO_INLINE int64_t outcome_row(int row) const {
    return group_index * search.rows + source_row(row);
  }

  // Calls visit(row, team) on each thread of the row's team.
  template <class Visit>
  static ADVMIMO_INLINE void each_row(const Visit& visit) {
    const unsigned thread = thread_here();
    const WarpTeam team{static_cast<int>(thread % kTeam), kTeam};
    for (int row = thread / kTeam; row < kRows; row += blockDim.x / kTeam) visit(row, team);
  }

  // Calls visit(feature, first of four rows, offset in the iterate). A thread gets the same quads
  // each time, so it needs no barrier to read what it wrote in an earlier call.
  template <class Visit>
  static ADVMIMO_INLINE void each_quad(int features, const Visit& visit) {
    for (unsigned at = thread_here() * kQuad; at < unsigned(features * kRows);
         at += blockDim.x * kQuad) {
      visit(at / kRows, at % kRows, at);
    }
  }

  // A row's start in `starts` [groups, rows, width], or else in `centres` [rows, width].
  template <class Number>
  ADVMIMO_INLINE const Number* start_of(int row, const Number* centres,
                                        const Number* starts) const {
    return starts ? starts + outcome_row(row) * search.width
                  : centres + source_row(row) * search.width;
  }

  ADVMIMO_INLINE float gradient_l1_norm(int row, WarpTeam team) const {
    const Column<float> own{gradient() + row, kRows};
    float norm = 0.0f;
    for (int i = team.first; i < search.width; i += kTeam) norm += magnitude(own[i]);
    return team.sum(norm);
  }

  const Launch& launch;
  const Search& search;
  const int group_index;
  const int64_t first_row;
};

}  // namespace advmimo::cuda
