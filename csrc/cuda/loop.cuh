// The whole attack. A block owns a tile of one group's rows, on chip from the first step to the
// last; blockIdx.x is the tile and blockIdx.y the group.
#pragma once

#include "common/objectives.h"
#include "common/update_rules.h"
#include "cuda/dense.cuh"

namespace advmimo::cuda {

template <int kTileRows, int kThreadRows>
class Tile {
 public:
  ADVMIMO_INLINE explicit Tile(const Launch& launch)
      : launch_(launch),
        search_(launch.search),
        layout_(launch.layout),
        group_(launch.groups[blockIdx.y]),
        shared_(static_cast<float*>(shared_memory())),
        first_row_(int64_t{blockIdx.x} * kTileRows),
        dense_(shared_ + launch.layout.weights, launch.layout.stage_floats) {}

  ADVMIMO_INLINE void run() {
    load_tile();
    const bool leads = in_team() && team().first == 0 && first_row_ + team_row() < search_.rows;
    float kept = 0.0f;
    for (int taken = 0;; ++taken) {
      const float value = evaluate(taken < search_.steps);
      const bool keeps = !search_.schedule || taken == 0 || is_better(value, kept);
      kept = keeps ? value : kept;
      // A frozen row scores the same at every later step.
      const bool frozen = search_.early_stop && is_broken(value, group_.threshold);
      if (in_team()) share_row_state(frozen, keeps);
      const bool goes_on = __syncthreads_or(leads && !frozen) && taken < search_.steps;
      if (search_.schedule || !goes_on) write_kept_rows();
      if (!goes_on) break;
      step(search_.schedule ? search_.schedule[taken] : 1.0f);
    }
    const Outcome& outcome = launch_.outcome;
    const int64_t first = blockIdx.y * search_.rows + first_row_;
    const bool broken = is_broken(kept, group_.threshold);
    if (leads) {
      outcome.value[first + team_row()] = kept;
      outcome.success[first + team_row()] = broken;
    }
    count_into(outcome.broken + blockIdx.y, leads && broken);
  }

 private:
  // Sums over a row's features are by a team of this size in every shape of tile, so that their
  // order, and a row's result, does not depend on how many rows there are.
  static constexpr int kTeam = 4;
  static_assert(kTileRows * kTeam <= kThreads && kTileRows * kTeam % kWarp == 0);

  struct RowData {
    const Operand<float>& data;
    int64_t row;
    int first;
    ADVMIMO_INLINE float operator[](int output) const { return data.at(row, first + output); }
  };

  static ADVMIMO_INLINE bool in_team() { return threadIdx.x < kTileRows * kTeam; }
  static ADVMIMO_INLINE int team_row() { return threadIdx.x / kTeam; }
  static ADVMIMO_INLINE WarpTeam team() { return {static_cast<int>(threadIdx.x % kTeam), kTeam}; }

  // A ragged tile is filled up with copies of the last row.
  ADVMIMO_INLINE int64_t source_row(int row) const {
    return at_most(first_row_ + row, search_.rows - 1);
  }

  ADVMIMO_INLINE float* values(int layer) const { return shared_ + layout_.values[layer & 1]; }

  ADVMIMO_INLINE void load_tile() {
    if (layout_.stage_floats == 0) {
      const Network& last = launch_.networks[group_.first_network + group_.networks - 1];
      float* to = shared_ + layout_.weights;
      for (int l = launch_.networks[group_.first_network].first_layer;
           l < last.first_layer + last.layers; ++l) {
        const Layer& layer = launch_.layers[l];
        start_copy(layer, {0, padded(layer.outputs), 0, padded(layer.inputs)}, to,
                   weight_stride(layer.inputs));
        to += resident_floats(layer);
      }
    }
    const int width = search_.width, columns = padded(width);
    const float* start =
        search_.start ? search_.start + blockIdx.y * search_.rows * width : search_.x;
    // Features vary fastest here, so that a warp reads neighbouring addresses.
    for (int index = threadIdx.x; index < columns * kTileRows; index += kThreads) {
      const int feature = index % columns, at = feature * kTileRows + index / columns;
      const int64_t row = source_row(index / columns);
      const Interval box = feature < width ? allowed_interval(search_, row, feature) : Interval{};
      shared_[layout_.x + at] =
          feature < width ? project(start[row * width + feature], box.low, box.high) : 0.0f;
      if (layout_.low != kAbsent) {
        shared_[layout_.low + at] = box.low;
        shared_[layout_.high + at] = box.high;
      }
      if (search_.momentum) shared_[layout_.momentum + at] = 0.0f;
    }
    finish_copies();
  }

  // Returns the objective to the threads of each row's team; leaves the input gradient on chip.
  ADVMIMO_INLINE float evaluate(bool with_gradient) {
    float value = 0.0f;
    int resident = 0;
    for (int n = 0; n < group_.networks; ++n) {
      const Network& network = launch_.networks[group_.first_network + n];
      const Layer* layers = launch_.layers + network.first_layer;
      const float* in = shifted_input(network);
      float* slopes = shared_ + layout_.slopes;
      for (int l = 0; l < network.layers; ++l) {
        dense_.forward(layers[l], resident, in, values(l), slopes);
        in = values(l);
        slopes += slope_floats(layers[l]);
        resident += resident_floats(layers[l]);
      }
      const int last = network.layers - 1;
      slopes -= slope_floats(layers[last]);
      if (in_team())
        value += score_row(n, values(last), slope_floats(layers[last]) ? slopes : nullptr);
      __syncthreads();
      for (int l = last, at = resident; with_gradient && l >= 0; --l) {
        const int before = l > 0 ? slope_floats(layers[l - 1]) : 0;
        slopes -= before;
        at -= resident_floats(layers[l]);
        dense_.backward(layers[l], at, values(l),
                        l > 0 ? values(l - 1) : shared_ + layout_.gradient,
                        before ? slopes : nullptr, l == 0 && n > 0);
      }
    }
    return value;
  }

  static ADVMIMO_INLINE int slope_floats(const Layer& layer) {
    return layer.activation == Activation::kNone ? 0 : padded(layer.outputs) * kTileRows;
  }

  ADVMIMO_INLINE const float* shifted_input(const Network& network) {
    const float* x = shared_ + layout_.x;
    if (!network.input_shift) return x;
    for (int at = threadIdx.x; at < padded(search_.width) * kTileRows; at += kThreads) {
      const int feature = at / kTileRows;
      values(1)[at] = feature < search_.width ? x[at] + network.input_shift[feature] : 0.0f;
    }
    __syncthreads();
    return values(1);
  }

  // Replaces the outputs by the gradient before the last activation.
  ADVMIMO_INLINE float score_row(int network, float* outputs, const float* slopes) {
    const Column<float> column{outputs + team_row(), kTileRows};
    const RowData data{group_.data, source_row(team_row()), network * group_.outputs};
    const float part =
        score(group_.objective, column, data, group_.outputs, group_.networks, team());
    for (int j = team().first; slopes && j < group_.outputs; j += kTeam) {
      column[j] *= slopes[j * kTileRows + team_row()];
    }
    return part;
  }

  ADVMIMO_INLINE void share_row_state(bool frozen, bool keeps) {
    float norm = 0.0f;
    if (search_.momentum) {
      const Column<float> gradient{shared_ + layout_.gradient + team_row(), kTileRows};
      for (int i = team().first; i < search_.width; i += kTeam) norm += magnitude(gradient[i]);
      norm = team().sum(norm);
    }
    if (team().first == 0) {
      shared_[layout_.norms + team_row()] = norm;
      shared_[layout_.frozen + team_row()] = frozen;
      shared_[layout_.keeps + team_row()] = keeps;
    }
  }

  // Each thread takes the features that it also steps, so no barrier is needed between the two.
  ADVMIMO_INLINE void write_kept_rows() {
    const int tile_row = threadIdx.x % kTileRows;
    const int64_t row = first_row_ + tile_row;
    if (row >= search_.rows || shared_[layout_.keeps + tile_row] == 0.0f) return;
    float* x_adv = launch_.outcome.x_adv + (blockIdx.y * search_.rows + row) * search_.width;
    for (int at = threadIdx.x; at < search_.width * kTileRows; at += kThreads) {
      x_adv[at / kTileRows] = shared_[layout_.x + at];
    }
  }

  ADVMIMO_INLINE void step(float scale) {
    const int tile_row = threadIdx.x % kTileRows;
    const int64_t row = source_row(tile_row);
    const float norm = shared_[layout_.norms + tile_row];
    const int end = shared_[layout_.frozen + tile_row] != 0.0f ? 0 : search_.width * kTileRows;
    for (int at = threadIdx.x; at < end; at += kThreads) {
      const int feature = at / kTileRows;
      float direction = shared_[layout_.gradient + at];
      if (search_.momentum) {
        float& momentum = shared_[layout_.momentum + at];
        direction = momentum = add_momentum(momentum, direction, norm, search_.decay);
      }
      const Interval box = layout_.low == kAbsent
                               ? allowed_interval(search_, row, feature)
                               : Interval{shared_[layout_.low + at], shared_[layout_.high + at]};
      float& x = shared_[layout_.x + at];
      const float size = search_.step_size.at(row, feature) * scale;
      x = scale < 0 ? restart_point(search_, scale, feature, box)
                    : sign_step(x, direction, size, box.low, box.high);
    }
    __syncthreads();
  }

  const Launch& launch_;
  const Search& search_;
  const Layout& layout_;
  const Group& group_;
  float* const shared_;
  const int64_t first_row_;
  Dense<kTileRows, kThreadRows> dense_;
};

template <int kTileRows, int kThreadRows>
__global__ void __launch_bounds__(kThreads, 2) loop_kernel(const __grid_constant__ Launch launch) {
  Tile<kTileRows, kThreadRows>(launch).run();
}

}  // namespace advmimo::cuda
