// A tile's rows under the L-infinity norm: sign steps within a box. See region.h.
#pragma once

#include "cpu/region.h"

namespace advmimo::cpu::ADVMIMO_ISA {

class Box {
 public:
  explicit Box(const LoopWork& work)
      : scratch_(work.scratch), search_(work.job->search), x_adv_(work.job->outcome.x_adv) {}

  void load(int64_t row, int lane) {
    for (int first = 0; first < search_.width; first += kLoadChunk) {
      Limits limits(search_, row, first);
      const float *low = limits.low, *high = limits.high;
      float* size = limits.step_size;
      const int count = limits.count;
      int short_steps = 0;
      for (int i = 0; i < count; ++i) short_steps += is_short_step(size[i], {low[i], high[i]});
      for (int i = 0; short_steps && i < count; ++i)
        size[i] = usable_step(size[i], {low[i], high[i]});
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
