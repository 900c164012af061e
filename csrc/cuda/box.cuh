// A tile's rows under the L-inf norm: sign steps within each feature's interval. See rows.cuh.
#pragma once

#include "common/update_rules.h"
#include "cuda/rows.cuh"

namespace advmimo::cuda {

template <int kRows>
class Box {
 public:
  ADVMIMO_INLINE explicit Box(const Rows<kRows>& rows) : rows_(rows), search_(rows.search) {}

  ADVMIMO_INLINE void load() const {
    const int width = search_.width, columns = padded(width);
    // Features vary fastest here, so that a warp reads neighbouring addresses.
    for (int index = threadIdx.x; index < columns * kRows; index += blockDim.x) {
      const int feature = index % columns, row = index / columns, at = feature * kRows + row;
      const Interval box =
          feature < width ? allowed_interval(search_, rows_.source_row(row), feature) : Interval{};
      rows_.x()[at] = feature < width ? own_start(row, feature, box) : 0.0f;
      lows()[at] = box.low;
      highs()[at] = box.high;
      if (search_.momentum) rows_.momentum()[at] = 0.0f;
    }
  }

  ADVMIMO_INLINE bool is_free(int row, int feature) const {
    const Interval box = interval(row, feature);
    return box.low < box.high;
  }

  ADVMIMO_INLINE void change_start(int row, WarpTeam team, bool moves, bool back) const {
    for (int i = team.first; moves && i < search_.width; i += team.size) {
      const Interval box = interval(row, i);
      rows_.x()[i * kRows + row] = back ? own_start(row, i, box) : spare_start(i, box);
    }
  }

  ADVMIMO_INLINE void prepare_step() const {
    if (!search_.momentum) return;
    rows_.each_row([&](int row, WarpTeam team) {
      const float norm = rows_.gradient_l1_norm(row, team);
      if (team.first == 0) rows_.state().gradient_norm[row] = norm;
    });
  }

  ADVMIMO_INLINE void step(float scale) const {
    rows_.each_quad(search_.width, [&](int feature, int row, int at) {
      Quad x = load_quad(rows_.x() + at), direction = load_quad(rows_.gradient() + at);
      const Quad low = load_quad(lows() + at), high = load_quad(highs() + at);
      const Quad frozen = load_quad(rows_.state().frozen + row);
      if (search_.momentum) {
        const Quad momentum = load_quad(rows_.momentum() + at);
        const Quad norm = load_quad(rows_.state().gradient_norm + row);
#pragma unroll
        for (int r = 0; r < kQuad; ++r) {
          direction.at[r] =
              add_momentum(momentum.at[r], direction.at[r], norm.at[r], search_.decay);
        }
        store(rows_.momentum() + at, direction);
      }
#pragma unroll
      for (int r = 0; r < kQuad; ++r) {
        const Interval box{low.at[r], high.at[r]};
        const float size =
            usable_step(search_.step_size.at(rows_.source_row(row + r), feature), box) * scale;
        const float moved = scale < 0
                                ? restart_point(search_, scale, feature, box)
                                : sign_step(x.at[r], direction.at[r], size, box.low, box.high);
        x.at[r] = frozen.at[r] != 0.0f ? x.at[r] : moved;
      }
      store(rows_.x() + at, x);
    });
  }

  ADVMIMO_INLINE void write_kept_rows() const {
    rows_.each_quad(search_.width, [&](int feature, int row, int at) {
      const Quad x = load_quad(rows_.x() + at), keeps = load_quad(rows_.state().keeps + row);
#pragma unroll
      for (int r = 0; r < kQuad; ++r) {
        if (keeps.at[r] == 0.0f) continue;
        rows_.launch.outcome.x_adv[rows_.outcome_row(row + r) * search_.width + feature] = x.at[r];
      }
    });
  }

 private:
  using Quad = Pack<float, kQuad>;

  static ADVMIMO_INLINE Quad load_quad(const float* source) { return cuda::load<kQuad>(source); }
  ADVMIMO_INLINE float* lows() const { return rows_.region(); }
  ADVMIMO_INLINE float* highs() const { return rows_.region() + rows_.array_size(); }

  ADVMIMO_INLINE Interval interval(int row, int feature) const {
    return {lows()[feature * kRows + row], highs()[feature * kRows + row]};
  }

  ADVMIMO_INLINE float own_start(int row, int feature, Interval box) const {
    return project(rows_.start_of(row, search_.x, search_.start)[feature], box.low, box.high);
  }

  const Rows<kRows>& rows_;
  const Search& search_;
};

}  // namespace advmimo::cuda
