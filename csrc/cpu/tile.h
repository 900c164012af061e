// The whole attack for one group, a tile of rows at a time.
//
// Each lane carries a row and that row's own step count. A row that is finished, or broken under
// early stop, leaves at once and a new one takes its lane; when none is left the tile narrows.
// The Region, a Box or a Ball, holds where the rows stand, and steps them.
#pragma once

#include "common/objectives.h"
#include "cpu/dense.h"
#include "cpu/graph/passes.h"
#include "cpu/region.h"

namespace advmimo::cpu::ADVMIMO_ISA {

template <class Region>
class Tile {
 public:
  Tile(const LoopWork& work, int group)
      : work_(work),
        scratch_(work.scratch),
        search_(work.job->search),
        sweep_(work.sweep),
        group_(work.job->groups[group]),
        group_index_(group),
        data_width_(group_.networks * group_.outputs),
        region_(work) {
    for (int64_t& row : row_) row = kVacant;
  }

  void run() {
    static_assert(kVectors == 3);
    while (!work_.cancelled(work_.context)) {
      if (has_vacancy_) refill();
      if (occupied_ == 0) break;
      if (occupied_ <= kLanes) {
        advance<1>();
      } else if (occupied_ <= 2 * kLanes) {
        advance<2>();
      } else {
        advance<3>();
      }
    }
    __atomic_fetch_add(work_.job->outcome.broken + group_index_, broken_, __ATOMIC_RELAXED);
  }

 private:
  static constexpr int64_t kVacant = -1;

  // Afterwards the first `occupied_` lanes hold rows, and no others.
  void refill() {
    has_vacancy_ = false;
    int64_t* const next_row = work_.next_row + group_index_;
    const bool larger = __atomic_load_n(next_row, __ATOMIC_RELAXED) < work_.portions.larger_until;
    const int portion = work_.portions.rows + (larger ? kLanes : 0);
    for (int lane = 0; occupied_ < portion && !exhausted_;) {
      const int wanted = portion - occupied_;
      int64_t row = __atomic_fetch_add(next_row, wanted, __ATOMIC_RELAXED);
      const int64_t end = at_most(row + wanted, search_.rows);
      exhausted_ = end == search_.rows;
      for (; row < end; ++row) {
        if (search_.early_stop && was_broken(row)) continue;
        while (row_[lane] != kVacant) ++lane;
        load(row, lane);
      }
    }
    for (int lane = 0, last = kTileRows - 1; lane < occupied_; ++lane) {
      if (row_[lane] != kVacant) continue;
      while (row_[last] == kVacant) --last;
      move(last, lane);
    }
  }

  // In an earlier sweep.
  bool was_broken(int64_t row) const {
    return sweep_.first_step > 0 && work_.job->outcome.success[result_index(row)];
  }

  void load(int64_t row, int lane) {
    region_.load(row, lane);
    for (int i = 0; search_.momentum && i < search_.width; ++i)
      cell(scratch_.momentum, i, lane) = 0;
    for (int j = 0; j < data_width_; ++j) cell(scratch_.data, j, lane) = group_.data.at(row, j);
    if (sweep_.first_step > 0) {
      restart(lane, search_.schedule[sweep_.first_step - 1]);
    } else {
      region_.go_to_start(result_index(row), lane);
      work_.job->outcome.stuck[result_index(row)] = false;
      starts_to_try_ = needs_gradient(search_, 0) ? 2 : 0;
    }
    broken_ -= was_broken(row);
    row_[lane] = row;
    began_[lane] = clock_;
    ++occupied_;
  }

  void restart(int lane, float entry) {
    const float* shares = restart_shares(search_, entry);
    region_.go_to_shares([shares](int feature) { return shares[feature]; }, lane);
  }

  bool can_step(int lane) const {
    for (int i = 0; i < search_.width; ++i) {
      if (magnitude(cell(scratch_.gradient, i, lane)) > 0 && region_.is_free(i, lane)) return true;
    }
    return false;
  }

  // Moves each new row that cannot step to the spare start, or the second time back to its own.
  // True if any was moved, and the tile must be scored again.
  bool change_starts(const Vector* values) {
    const bool back = --starts_to_try_ == 0;
    bool moved = false;
    for (int lane = 0; lane < occupied_; ++lane) {
      const bool broken = is_broken(values[lane / kLanes][lane % kLanes], group_.threshold);
      if (began_[lane] != clock_ || broken || can_step(lane)) continue;
      if (back) {
        region_.go_to_start(result_index(row_[lane]), lane);
      } else {
        region_.go_to_shares([](int feature) { return spare_share(feature); }, lane);
      }
      work_.job->outcome.stuck[result_index(row_[lane])] = back;
      moved = true;
    }
    if (!moved) starts_to_try_ = 0;
    return moved;
  }

  void move(int from, int to) {
    region_.move(from, to);
    if (search_.momentum) copy_lane(from, to, search_.width, scratch_.momentum);
    copy_lane(from, to, data_width_, scratch_.data);
    row_[to] = row_[from];
    began_[to] = began_[from];
    row_[from] = kVacant;
  }

  // Makes where the row stands its result.
  void keep(int lane, float value) {
    region_.write(result_index(row_[lane]), lane);
    work_.job->outcome.value[result_index(row_[lane])] = value;
  }

  float kept_value(int lane) const { return work_.job->outcome.value[result_index(row_[lane])]; }

  void retire(int lane) {
    const bool broken = is_broken(kept_value(lane), group_.threshold);
    work_.job->outcome.success[result_index(row_[lane])] = broken;
    work_.job->outcome.stuck[result_index(row_[lane])] &= !broken;
    broken_ += broken;
    row_[lane] = kVacant;
    --occupied_;
    has_vacancy_ = true;
  }

  int64_t result_index(int64_t row) const { return group_index_ * search_.rows + row; }

  int64_t steps_taken(int lane) const { return sweep_.first_step + clock_ - began_[lane]; }

  template <class Pass, int kUsed>
  void score_networks(Vector (&values)[kUsed], bool with_gradient) {
    for (int n = 0; n < group_.networks; ++n) {
      Pass pass(work_, group_.first_network + n);
      Feature* outputs = pass.forward();
      Feature* data = features(scratch_.data) + n * group_.outputs;
      for (int v = 0; v < kUsed; ++v) {
        values[v] +=
            score(group_.objective, Column<Vector>{*outputs + v, kVectors},
                  Column<Vector>{*data + v, kVectors}, group_.outputs, group_.networks, Alone{});
      }
      if (with_gradient) pass.backward(n > 0);
    }
  }

  // Scores every row where it stands, retires those that are done, and steps the rest.
  template <int kUsed>
  void advance() {
    const int rows = occupied_;
    bool stepping = false;
    for (int lane = 0; lane < rows && !stepping; ++lane) {
      const int64_t taken = steps_taken(lane);
      stepping = taken < sweep_.last_step && needs_gradient(search_, taken);
    }

    region_.template settle<kUsed>();
    Vector values[kUsed] = {};
    const bool scoring = stepping || sweep_.scored;
    if (scoring && work_.programs) {
      score_networks<GraphPass<kUsed>>(values, stepping);
    } else if (scoring) {
      score_networks<DensePass<kUsed>>(values, stepping);
    }
    if (starts_to_try_ > 0 && change_starts(values)) return;

    Vector scales[kUsed];
    for (Vector& scale : scales) scale = splat<Vector>(1.0f);
    // Without early stop all lanes keep in step, and usually only their last point matters.
    const bool judging = search_.early_stop || search_.schedule || !stepping;
    for (int lane = 0; judging && lane < rows; ++lane) {
      const float value = values[lane / kLanes][lane % kLanes];
      const int64_t taken = steps_taken(lane);
      const bool done =
          taken == sweep_.last_step || (search_.early_stop && is_broken(value, group_.threshold));
      if (search_.schedule ? taken == 0 || is_better(value, kept_value(lane)) : done) {
        keep(lane, value);
      }
      if (done) {
        retire(lane);
      } else if (search_.schedule) {
        scales[lane / kLanes][lane % kLanes] = search_.schedule[taken];
      }
    }
    if (stepping) step<kUsed>(scales);
    for (int lane = 0; search_.schedule && lane < rows; ++lane) {
      const float entry = scales[lane / kLanes][lane % kLanes];
      if (entry < 0) restart(lane, entry);
    }
    ++clock_;
  }

  template <int kUsed>
  void step(const Vector* scales) {
    const int width = search_.width;
    const Feature* direction = features(scratch_.gradient);
    if (search_.momentum) {
      Feature* momentum = features(scratch_.momentum);
      const Vector decay = splat<Vector>(search_.decay);
      for (int v = 0; v < kUsed; ++v) {
        Vector norm{};
        for (int i = 0; i < width; ++i) norm += magnitude(direction[i][v]);
        for (int i = 0; i < width; ++i) {
          momentum[i][v] = add_momentum(momentum[i][v], direction[i][v], norm, decay);
        }
      }
      direction = momentum;
    }
    region_.template step<kUsed>(direction, scales);
  }

  const LoopWork& work_;
  const Scratch scratch_;
  const Search search_;
  const Sweep sweep_;
  const Group group_;
  const int group_index_, data_width_;
  Region region_;
  int64_t row_[kTileRows];
  int64_t began_[kTileRows] = {};  // on the clock, which counts the tile's steps
  int64_t clock_ = 0;
  int occupied_ = 0;
  int starts_to_try_ = 0;  // by the rows that the last refill brought
  bool has_vacancy_ = true, exhausted_ = false;
  int64_t broken_ = 0;
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
