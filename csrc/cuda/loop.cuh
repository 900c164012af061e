// The whole attack. A block owns a tile of one group's rows from the first step to the last, and
// then takes another.
#pragma once

#include "common/objectives.h"
#include "common/update_rules.h"
#include "cuda/dense.cuh"

namespace advmimo::cuda {

template <int kRows>
class Tile {
 public:
  ADVMIMO_INLINE Tile(const Launch& launch, int group, int64_t first_row)
      : launch_(launch), search_(launch.search), group_index_(group), first_row_(first_row) {}

  ADVMIMO_INLINE void run() {
    load_tile();
    // Thread r leads row r.
    const int row = threadIdx.x;
    const bool leads = row < kRows && first_row_ + row < search_.rows;
    float kept = 0.0f;
    bool stuck = false;
    int starts_to_try = needs_gradient(search_, 0) ? 2 : 0;
    for (int taken = 0;;) {
      evaluate(needs_gradient(search_, taken));
      if (starts_to_try > 0) {
        const bool back = --starts_to_try == 0;
        if (move_flat_rows(back)) {
          stuck = back && leads && state().flat[row] != 0.0f;
          continue;
        }
        starts_to_try = 0;
      }
      if (search_.momentum) share_gradient_norms();
      bool frozen = false;
      if (row < kRows) {
        const float value = state().value[row];
        const bool keeps = !search_.schedule || taken == 0 || is_better(value, kept);
        kept = keeps ? value : kept;
        // A frozen row scores the same at every later step.
        frozen = search_.early_stop && is_broken(value, group().threshold);
        state().frozen[row] = frozen;
        state().keeps[row] = keeps && leads;
      }
      const bool goes_on = __syncthreads_or(leads && !frozen) && taken < search_.steps;
      if (search_.schedule || !goes_on) write_kept_rows();
      if (!goes_on) break;
      step(search_.schedule ? search_.schedule[taken] : 1.0f);
      ++taken;
    }
    const Outcome& outcome = launch_.outcome;
    const bool broken = is_broken(kept, group().threshold);
    if (leads) {
      outcome.value[outcome_row(row)] = kept;
      outcome.success[outcome_row(row)] = broken;
      outcome.stuck[outcome_row(row)] = stuck && !broken;
    }
    count_into(outcome.broken + group_index_, leads && broken);
  }

 private:
  // Sums over a row's features are by a team of this size in every tiling, so that their order,
  // and a row's result, does not depend on how many rows there are.
  static constexpr int kTeam = 8;
  static_assert(kRows * kTeam % kWarp == 0);
  static constexpr int kPitch = Dense<kRows>::kPitch;
  using Quad = Pack<float, kQuad>;
  enum Array { kX, kGradient, kLow, kHigh, kMomentum };

  struct RowData {
    const Operand<float>& data;
    int64_t row;
    int first;
    ADVMIMO_INLINE float operator[](int output) const { return data.at(row, first + output); }
  };

  ADVMIMO_INLINE const Group& group() const { return launch_.groups[group_index_]; }
  static ADVMIMO_INLINE float* shared() { return static_cast<float*>(shared_memory()); }

  ADVMIMO_INLINE float* at(Place place) const {
    const int64_t own_scratch = int64_t{blockIdx.x} * launch_.layout.scratch_floats;
    return (place.on_chip ? shared() : launch_.scratch + own_scratch) + place.offset;
  }

  ADVMIMO_INLINE float* iterate(Array array) const {
    return at(launch_.layout.iterate) + array * padded(search_.width) * kRows;
  }

  ADVMIMO_INLINE float* values(int layer) const {
    return shared() + launch_.layout.values[layer & 1];
  }

  ADVMIMO_INLINE RowState<kRows>& state() const {
    return *reinterpret_cast<RowState<kRows>*>(shared() + launch_.layout.row_state);
  }

  // A ragged tile is filled up with copies of the last row.
  ADVMIMO_INLINE int64_t source_row(int row) const {
    return at_most(first_row_ + row, search_.rows - 1);
  }

  ADVMIMO_INLINE int64_t outcome_row(int row) const {
    return group_index_ * search_.rows + source_row(row);
  }

  // Calls visit(row, team) on each thread of the row's team.
  template <class Visit>
  static ADVMIMO_INLINE void each_row(const Visit& visit) {
    const WarpTeam team{static_cast<int>(threadIdx.x % kTeam), kTeam};
    for (int row = threadIdx.x / kTeam; row < kRows; row += blockDim.x / kTeam) visit(row, team);
  }

  // Calls visit(feature, first of four rows, offset in the iterate). A thread gets the same quads
  // each time, so it needs no barrier to read what it wrote in an earlier call.
  template <class Visit>
  static ADVMIMO_INLINE void each_quad(int features, const Visit& visit) {
    for (unsigned at = threadIdx.x * kQuad; at < unsigned(features * kRows);
         at += blockDim.x * kQuad) {
      visit(at / kRows, at % kRows, at);
    }
  }

  ADVMIMO_INLINE float own_start(int row, int feature, Interval box) const {
    const float* start = search_.start ? search_.start + outcome_row(row) * search_.width
                                       : search_.x + source_row(row) * search_.width;
    return project(start[feature], box.low, box.high);
  }

  ADVMIMO_INLINE void load_tile() const {
    const int width = search_.width, columns = padded(width);
    // Features vary fastest here, so that a warp reads neighbouring addresses.
    for (int index = threadIdx.x; index < columns * kRows; index += blockDim.x) {
      const int feature = index % columns, row = index / columns, at = feature * kRows + row;
      const Interval box =
          feature < width ? allowed_interval(search_, source_row(row), feature) : Interval{};
      iterate(kX)[at] = feature < width ? own_start(row, feature, box) : 0.0f;
      iterate(kLow)[at] = box.low;
      iterate(kHigh)[at] = box.high;
      if (search_.momentum) iterate(kMomentum)[at] = 0.0f;
    }
    __syncthreads();
  }

  // Leaves each row's objective in the state, and its input gradient in the iterate.
  ADVMIMO_INLINE void evaluate(bool with_gradient) const {
    const Dense<kRows> dense;
    for (int n = 0; n < group().networks; ++n) {
      const Network& network = launch_.networks[group().first_network + n];
      const Layer* layers = launch_.layers + network.first_layer;
      const float* packed = launch_.packed + launch_.first_packed[group().first_network + n];
      float* slopes = at(launch_.layout.slopes);
      feed(network);
      for (int l = 0; l < network.layers; ++l) {
        dense.forward(layers[l], packed, values(l + 1), values(l), slopes);
        slopes += slope_floats(layers[l]);
        packed += packed_floats(layers[l]);
        __syncthreads();
      }
      const int last = network.layers - 1;
      slopes -= slope_floats(layers[last]);
      score_rows(n, values(last), slope_floats(layers[last]) ? slopes : nullptr);
      for (int l = last; with_gradient && l >= 0; --l) {
        packed -= packed_floats(layers[l]);
        if (l > 0) {
          const int before = slope_floats(layers[l - 1]);
          slopes -= before;
          dense.backward(layers[l], packed, values(l), values(l - 1), before ? slopes : nullptr);
        } else {
          dense.backward_to_input(layers[0], packed, values(0), iterate(kGradient), n > 0);
        }
        __syncthreads();
      }
    }
  }

  static ADVMIMO_INLINE int slope_floats(const Layer& layer) {
    return layer.activation == Activation::kNone ? 0 : padded(layer.outputs) * kRows;
  }

  // Puts x, with the network's shift, where the first layer reads it.
  ADVMIMO_INLINE void feed(const Network& network) const {
    each_quad(padded(search_.width), [&](int feature, int row, int at) {
      Quad x = load<kQuad>(iterate(kX) + at);
      if (network.input_shift && feature < search_.width) {
#pragma unroll
        for (int r = 0; r < kQuad; ++r) x.at[r] += network.input_shift[feature];
      }
      store(values(1) + feature * kPitch + row, x);
    });
    __syncthreads();
  }

  // Replaces the outputs by the gradient before the last activation.
  ADVMIMO_INLINE void score_rows(int network, float* outputs, const float* slopes) const {
    const int width = group().outputs;
    each_row([&](int row, WarpTeam team) {
      const Column<float> column{outputs + row, kPitch};
      const RowData data{group().data, source_row(row), network * width};
      const float part = score(group().objective, column, data, width, group().networks, team);
      for (int j = team.first; slopes && j < width; j += kTeam)
        column[j] *= slopes[j * kRows + row];
      if (team.first == 0) state().value[row] = (network ? state().value[row] : 0.0f) + part;
    });
    __syncthreads();
  }

  // Moves each unbroken row that has no direction to the spare start, or `back` to its own.
  // Tells every thread whether there was one.
  ADVMIMO_INLINE bool move_flat_rows(bool back) const {
    bool any_flat = false;
    each_row([&](int row, WarpTeam team) {
      const Column<float> x{iterate(kX) + row, kRows}, gradient{iterate(kGradient) + row, kRows};
      const Column<float> low{iterate(kLow) + row, kRows}, high{iterate(kHigh) + row, kRows};
      int directions = 0;
      for (int i = team.first; i < search_.width; i += kTeam) {
        directions += has_direction(gradient[i], {low[i], high[i]});
      }
      const bool flat =
          team.sum(directions) == 0 && !is_broken(state().value[row], group().threshold);
      if (team.first == 0) state().flat[row] = flat;
      any_flat |= flat;
      for (int i = team.first; flat && i < search_.width; i += kTeam) {
        const Interval box{low[i], high[i]};
        x[i] = back ? own_start(row, i, box) : spare_start(i, box);
      }
    });
    return __syncthreads_or(any_flat);
  }

  ADVMIMO_INLINE void share_gradient_norms() const {
    each_row([&](int row, WarpTeam team) {
      const Column<float> gradient{iterate(kGradient) + row, kRows};
      float norm = 0.0f;
      for (int i = team.first; i < search_.width; i += kTeam) norm += magnitude(gradient[i]);
      norm = team.sum(norm);
      if (team.first == 0) state().gradient_norm[row] = norm;
    });
  }

  ADVMIMO_INLINE void write_kept_rows() const {
    each_quad(search_.width, [&](int feature, int row, int at) {
      const Quad x = load<kQuad>(iterate(kX) + at), keeps = load<kQuad>(state().keeps + row);
#pragma unroll
      for (int r = 0; r < kQuad; ++r) {
        if (keeps.at[r] == 0.0f) continue;
        launch_.outcome.x_adv[outcome_row(row + r) * search_.width + feature] = x.at[r];
      }
    });
  }

  ADVMIMO_INLINE void step(float scale) const {
    each_quad(search_.width, [&](int feature, int row, int at) {
      Quad x = load<kQuad>(iterate(kX) + at), direction = load<kQuad>(iterate(kGradient) + at);
      const Quad low = load<kQuad>(iterate(kLow) + at), high = load<kQuad>(iterate(kHigh) + at);
      const Quad frozen = load<kQuad>(state().frozen + row);
      if (search_.momentum) {
        const Quad momentum = load<kQuad>(iterate(kMomentum) + at);
        const Quad norm = load<kQuad>(state().gradient_norm + row);
#pragma unroll
        for (int r = 0; r < kQuad; ++r) {
          direction.at[r] =
              add_momentum(momentum.at[r], direction.at[r], norm.at[r], search_.decay);
        }
        store(iterate(kMomentum) + at, direction);
      }
#pragma unroll
      for (int r = 0; r < kQuad; ++r) {
        const Interval box{low.at[r], high.at[r]};
        const float size =
            usable_step(search_.step_size.at(source_row(row + r), feature), box) * scale;
        const float moved = scale < 0
                                ? restart_point(search_, scale, feature, box)
                                : sign_step(x.at[r], direction.at[r], size, box.low, box.high);
        x.at[r] = frozen.at[r] != 0.0f ? x.at[r] : moved;
      }
      store(iterate(kX) + at, x);
    });
  }

  const Launch& launch_;
  const Search& search_;
  const int group_index_;
  const int64_t first_row_;
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, full_blocks(kRows))
    loop_kernel(const __grid_constant__ Launch launch) {
  const int64_t tiles = round_up(launch.search.rows, kRows) / kRows;
  for (int64_t tile = blockIdx.x; tile < tiles * launch.group_count; tile += gridDim.x) {
    Tile<kRows>(launch, static_cast<int>(tile / tiles), tile % tiles * kRows).run();
  }
}

}  // namespace advmimo::cuda
