// A tile's rows under the L-infinity norm: sign steps within a box. See region.h.
#pragma once

#include "cpu/region.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// True if there were any.
ADVMIMO_INLINE bool round_short_steps(Limits& limits) {
  const float *low = limits.low, *high = limits.high;
  float* size = limits.step_size;
  int short_steps = 0;
  for (int i = 0; i < limits.count; ++i) short_steps += is_short_step(size[i], {low[i], high[i]});
  for (int i = 0; short_steps && i < limits.count; ++i) {
    size[i] = usable_step(size[i], {low[i], high[i]});
  }
  return short_steps;
}

// The same box, as rows, for the step kernel.
inline bool write_boxes(const Search& search, float* low, float* high, float* step_size) {
  bool rounded = false;
  for (int64_t row = 0; row < search.rows; ++row) {
    for (int first = 0; first < search.width; first += kLoadChunk) {
      Limits limits(search, row, first);
      rounded |= round_short_steps(limits);
      const int64_t at = row * search.width + first;
      for (int i = 0; i < limits.count; ++i) {
        low[at + i] = limits.low[i];
        high[at + i] = limits.high[i];
        step_size[at + i] = limits.step_size[i];
      }
    }
  }
  return rounded;
}

class Box {
 public:
  explicit Box(const LoopWork& work)
      : scratch_(work.scratch), search_(work.job->search), x_adv_(work.job->outcome.x_adv) {}

  void load(int64_t row, int lane) {
    for (int first = 0; first < search_.width; first += kLoadChunk) {
      Limits limits(search_, row, first);
      const float *low = limits.low, *high = limits.high;
      const float* size = limits.step_size;
      const int count = limits.count;
      round_short_steps(limits);
      for (int i = 0; i < count; ++i) {
        cell(scratch_.low, first + i, lane) = low[i];
        cell(scratch_.high, first + i, lane) = high[i];
        cell(scratch_.step_size, first + i, lane) = size[i];
      }
    }
  }

  void go_to_start(int64_t index, int lane) {
    const float* start = start_of(search_, search_.x, search_.start, index);
    for (int i = 0; i < search_.width; ++i) {
      const Interval allowed = interval(i, lane);
      cell(scratch_.x, i, lane) = project(start[i], allowed.low, allowed.high);
    }
  }

  template <class Share>
  void go_to_shares(Share share, int lane) {
    for (int i = 0; i < search_.width; ++i) {
      cell(scratch_.x, i, lane) = point_at(share(i), interval(i, lane));
    }
  }

  template <int kUsed>
  void step(const Feature* direction, const Vector* scales) {
    Feature* x = features(scratch_.x);
    const Feature *low = features(scratch_.low), *high = features(scratch_.high);
    const Feature* size = features(scratch_.step_size);
    for (int i = 0, width = search_.width; i < width; ++i) {
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
        x[i][v] =
            sign_step(x[i][v], direction[i][v], size[i][v] * scales[v], low[i][v], high[i][v]);
      }
    }
  }

  template <int kUsed>
  void settle() {}

  bool is_free(int feature, int lane) const {
    return cell(scratch_.low, feature, lane) < cell(scratch_.high, feature, lane);
  }

  void move(int from, int to) {
    copy_lane(from, to, search_.width, scratch_.x, scratch_.low, scratch_.high, scratch_.step_size);
  }

  void write(int64_t index, int lane) const {
    float* x_adv = x_adv_ + index * search_.width;
    for (int i = 0; i < search_.width; ++i) x_adv[i] = cell(scratch_.x, i, lane);
  }

 private:
  Interval interval(int feature, int lane) const {
    return {cell(scratch_.low, feature, lane), cell(scratch_.high, feature, lane)};
  }

  const Scratch scratch_;
  const Search search_;
  float* const x_adv_;
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
