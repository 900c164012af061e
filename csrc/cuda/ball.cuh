// A tile's rows under the L2 norm: steps of steepest ascent, clamped to the box and then scaled
// into the ball |offset / eps| <= 1. See rows.cuh; the twin is csrc/cpu/ball.h.
//
// The iterate is the offset from the centre, in double, where steps too short for a float add up.
// A feature of a row always has the same thread of the row's team, so offsets need no barrier.
#pragma once

#include "common/ball_rules.h"
#include "common/update_rules.h"
#include "cuda/rows.cuh"

namespace advmimo::cuda {

template <int kRows>
class Ball {
 public:
  ADVMIMO_INLINE explicit Ball(const Rows<kRows>& rows)
      : rows_(rows), search_(rows.search), exact_(rows.launch.float64_rows) {}

  ADVMIMO_INLINE void load() const {
    rows_.each_row([&](int row, WarpTeam team) {
      for (int i = team.first; i < padded(search_.width); i += team.size) {
        rows_.x()[i * kRows + row] = 0.0f;
        if (search_.momentum) rows_.momentum()[i * kRows + row] = 0.0f;
      }
      each_feature(team, [&](int i) {
        const int64_t source = rows_.source_row(row);
        const Interval box = allowed_interval(search_, source, i);
        const double low = exact_.x ? exact_.low.at(source, i) : box.low;
        const double high = exact_.x ? exact_.high.at(source, i) : box.high;
        own(kLow, row)[i] = -room_above(-centre(row, i), eps(row, i), -low);
        own(kHigh, row)[i] = room_above(centre(row, i), eps(row, i), high);
        go_to_start(row, i);
      });
      settle(row, team);
    });
  }

  ADVMIMO_INLINE bool is_free(int row, int feature) const {
    return own(kLow, row)[feature] < own(kHigh, row)[feature];
  }

  ADVMIMO_INLINE void change_start(int row, WarpTeam team, bool moves, bool back) const {
    if (moves) {
      each_feature(
          team, [&](int i) { back ? go_to_start(row, i) : go_to_share(row, i, spare_share(i)); });
    }
    settle(row, team);
  }

  ADVMIMO_INLINE void prepare_step() const {}

  ADVMIMO_INLINE void step(float scale) const {
    rows_.each_row([&](int row, WarpTeam team) {
      const bool moves = rows_.state().frozen[row] == 0.0f;
      if (scale >= 0) {
        ascend(row, team, moves ? scale : 0.0f);
      } else if (moves) {
        each_feature(team, [&](int i) { go_to_share(row, i, restart_shares(search_, scale)[i]); });
      }
      settle(row, team);
    });
    __syncthreads();
  }

  ADVMIMO_INLINE void write_kept_rows() const {
    rows_.each_row([&](int row, WarpTeam team) {
      if (rows_.state().keeps[row] == 0.0f) return;
      const int64_t first = rows_.outcome_row(row) * search_.width;
      each_feature(team, [&](int i) {
        if (exact_.x) {
          exact_.x_adv[first + i] = double_within(centre(row, i), own(kOffset, row)[i]);
        } else {
          rows_.launch.outcome.x_adv[first + i] = rows_.x()[i * kRows + row];
        }
      });
    });
  }

 private:
  // Each is [kRows][features]. The limits are those of the offset.
  enum Array { kOffset, kLow, kHigh, kArrays };
  static_assert(kArrays * sizeof(double) == region_floats(Norm::kL2) * sizeof(float));

  ADVMIMO_INLINE double* own(Array array, int row) const {
    return reinterpret_cast<double*>(rows_.region()) +
           (array * kRows + row) * padded(search_.width);
  }

  template <class Visit>
  ADVMIMO_INLINE void each_feature(WarpTeam team, const Visit& visit) const {
#pragma unroll 1
    for (int i = team.first; i < search_.width; i += team.size) visit(i);
  }

  ADVMIMO_INLINE double centre(int row, int feature) const {
    const int64_t at = rows_.source_row(row) * search_.width + feature;
    return exact_.x ? exact_.x[at] : search_.x[at];
  }

  ADVMIMO_INLINE double eps(int row, int feature) const {
    return search_.eps.at(rows_.source_row(row), feature);
  }

  ADVMIMO_INLINE void go_to(int row, int feature, double offset) const {
    own(kOffset, row)[feature] = project(offset, own(kLow, row)[feature], own(kHigh, row)[feature]);
  }

  ADVMIMO_INLINE void go_to_start(int row, int feature) const {
    const double start = exact_.x ? rows_.start_of(row, exact_.x, exact_.start)[feature]
                                  : rows_.start_of(row, search_.x, search_.start)[feature];
    go_to(row, feature, start - centre(row, feature));
  }

  ADVMIMO_INLINE void go_to_share(int row, int feature, float share) const {
    const double low = own(kLow, row)[feature], high = own(kHigh, row)[feature];
    go_to(row, feature, low + share * (high - low));
  }

  // A row whose direction is 0, or is not finite, stays where it is.
  ADVMIMO_INLINE void ascend(int row, WarpTeam team, float scale) const {
    const Column<float> gradient{rows_.gradient() + row, kRows};
    Column<float> direction = gradient;
    if (search_.momentum) {
      const float norm = rows_.gradient_l1_norm(row, team);
      direction.data = rows_.momentum() + row;
      each_feature(team, [&](int i) {
        direction[i] = add_momentum(direction[i], gradient[i], norm, search_.decay);
      });
    }
    // The square of a float neither vanishes nor overflows in double.
    double square = 0;
    each_feature(team, [&](int i) {
      const double scaled = direction[i] * eps(row, i);
      square += scaled * scaled;
    });
    square = team.sum(square);
    const double gain = square > 0 ? scale / sqrt(square) : 0;
    each_feature(team, [&](int i) {
      const float size = search_.step_size.at(rows_.source_row(row), i);
      const double change = direction[i] * eps(row, i) * gain * size;
      go_to(row, i, own(kOffset, row)[i] + (change == change ? change : 0));
    });
  }

  // Brings x up to date. It changes nothing the second time, so a row does not feel another's move.
  ADVMIMO_INLINE void settle(int row, WarpTeam team) const {
    double* offset = own(kOffset, row);
    double square = 0;
    each_feature(team, [&](int i) {
      const double share = eps(row, i) > 0 ? offset[i] / eps(row, i) : 0;
      square += share * share;
    });
    const double factor = factor_into_ball(sqrt(team.sum(square)));
    each_feature(team, [&](int i) {
      const double inside = offset[i] *= factor, from = centre(row, i);
      const double nearest = static_cast<float>(from + inside);
      rows_.x()[i * kRows + row] =
          static_cast<float>(exact_.x ? nearest : toward_centre(nearest, from, inside));
    });
  }

  const Rows<kRows>& rows_;
  const Search& search_;
  const Float64Rows& exact_;
};

}  // namespace advmimo::cuda
