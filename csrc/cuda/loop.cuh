// The whole attack. A block owns a tile of one group's rows from the first step to the last, and
// then takes another.
#pragma once

#include "common/objectives.h"
#include "cuda/ball.cuh"
#include "cuda/box.cuh"
#include "cuda/dense.cuh"

namespace advmimo::cuda {

template <int kRows>
class Tile {
 public:
  ADVMIMO_INLINE Tile(const Launch& launch, int group, int64_t first_row)
      : rows_(launch, group, first_row), search_(launch.search) {}

  ADVMIMO_INLINE void run() {
    in_region([](auto region) { region.load(); });
    __syncthreads();
    // Thread r leads row r.
    const int row = threadIdx.x;
    const bool leads = row < kRows && rows_.first_row + row < search_.rows;
    if (leads) rows_.state().flat[row] = false;
    int starts_to_try = needs_gradient(search_, 0) ? 2 : 0;
    for (int taken = 0;;) {
      evaluate(needs_gradient(search_, taken));
      if (starts_to_try > 0) {
        const bool back = --starts_to_try == 0;
        if (move_flat_rows(back)) continue;
        starts_to_try = 0;
      }
      in_region([](auto region) { region.prepare_step(); });
      bool frozen = false;
      if (row < kRows) {
        const float value = rows_.state().value[row];
        float& kept = rows_.state().kept[row];
        const bool keeps = !search_.schedule || taken == 0 || is_better(value, kept);
        if (keeps) kept = value;
        // A frozen row scores the same at every later step.
        frozen = search_.early_stop && is_broken(value, rows_.group().threshold);
        rows_.state().frozen[row] = frozen;
        rows_.state().keeps[row] = keeps && leads;
      }
      const bool goes_on = __syncthreads_or(leads && !frozen) && taken < search_.steps;
      if (search_.schedule || !goes_on) in_region([](auto region) { region.write_kept_rows(); });
      if (!goes_on) break;
      const float scale = search_.schedule ? search_.schedule[taken] : 1.0f;
      in_region([scale](auto region) { region.step(scale); });
      ++taken;
    }
    const Outcome& outcome = rows_.launch.outcome;
    const bool broken = leads && is_broken(rows_.state().kept[row], rows_.group().threshold);
    if (leads) {
      outcome.value[rows_.outcome_row(row)] = rows_.state().kept[row];
      outcome.success[rows_.outcome_row(row)] = broken;
      outcome.stuck[rows_.outcome_row(row)] = rows_.state().flat[row] != 0.0f && !broken;
    }
    count_into(outcome.broken + rows_.group_index, broken);
  }

 private:
  static constexpr int kPitch = Dense<kRows>::kPitch;
  using Quad = Pack<float, kQuad>;

  struct RowData {
    const Operand<float>& data;
    int64_t row;
    int first;
    ADVMIMO_INLINE float operator[](int output) const { return data.at(row, first + output); }
  };

  // A kernel for each norm would double the build, to spare a few branches a step.
  template <class Visit>
  ADVMIMO_INLINE void in_region(const Visit& visit) const {
    if (rows_.launch.norm == Norm::kL2) return visit(Ball<kRows>(rows_));
    visit(Box<kRows>(rows_));
  }

  // Leaves each row's objective in the state, and its input gradient in the iterate.
  ADVMIMO_INLINE void evaluate(bool with_gradient) const {
    const Dense<kRows> dense;
    for (int n = 0; n < rows_.group().networks; ++n) {
      const Network& network = rows_.launch.networks[rows_.group().first_network + n];
      const Layer* layers = rows_.launch.layers + network.first_layer;
      const float* packed =
          rows_.launch.packed + rows_.launch.first_packed[rows_.group().first_network + n];
      float* slopes = rows_.at(rows_.launch.layout.slopes);
      feed(network);
      for (int l = 0; l < network.layers; ++l) {
        dense.forward(layers[l], packed, rows_.values(l + 1), rows_.values(l), slopes);
        slopes += slope_floats(layers[l]);
        packed += packed_floats(layers[l]);
        __syncthreads();
      }
      const int last = network.layers - 1;
      slopes -= slope_floats(layers[last]);
      score_rows(n, rows_.values(last), slope_floats(layers[last]) ? slopes : nullptr);
      for (int l = last; with_gradient && l >= 0; --l) {
        packed -= packed_floats(layers[l]);
        if (l > 0) {
          const int before = slope_floats(layers[l - 1]);
          slopes -= before;
          dense.backward(layers[l], packed, rows_.values(l), rows_.values(l - 1),
                         before ? slopes : nullptr);
        } else {
          dense.backward_to_input(layers[0], packed, rows_.values(0), rows_.gradient(), n > 0);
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
    rows_.each_quad(padded(search_.width), [&](int feature, int row, int at) {
      Quad x = load<kQuad>(rows_.x() + at);
      if (network.input_shift && feature < search_.width) {
#pragma unroll
        for (int r = 0; r < kQuad; ++r) x.at[r] += network.input_shift[feature];
      }
      store(rows_.values(1) + feature * kPitch + row, x);
    });
    __syncthreads();
  }

  // Replaces the outputs by the gradient before the last activation.
  ADVMIMO_INLINE void score_rows(int network, float* outputs, const float* slopes) const {
    const int width = rows_.group().outputs;
    rows_.each_row([&](int row, WarpTeam team) {
      const Column<float> column{outputs + row, kPitch};
      const RowData data{rows_.group().data, rows_.source_row(row), network * width};
      const float part =
          score(rows_.group().objective, column, data, width, rows_.group().networks, team);
      for (int j = team.first; slopes && j < width; j += team.size)
        column[j] *= slopes[j * kRows + row];
      if (team.first == 0)
        rows_.state().value[row] = (network ? rows_.state().value[row] : 0.0f) + part;
    });
    __syncthreads();
  }

  // Moves each unbroken row that has no direction to the spare start, or `back` to its own.
  // Tells every thread whether there was one.
  ADVMIMO_INLINE bool move_flat_rows(bool back) const {
    bool any_flat = false;
    in_region([&](auto region) {
      rows_.each_row([&](int row, WarpTeam team) {
        const Column<float> gradient{rows_.gradient() + row, kRows};
        int directions = 0;
        for (int i = team.first; i < search_.width; i += team.size) {
          directions += has_direction(gradient[i], region.is_free(row, i));
        }
        const bool flat = team.sum(directions) == 0 &&
                          !is_broken(rows_.state().value[row], rows_.group().threshold);
        if (team.first == 0) rows_.state().flat[row] = flat;
        any_flat |= flat;
        region.change_start(row, team, flat, back);
      });
    });
    return __syncthreads_or(any_flat);
  }

  const Rows<kRows> rows_;
  const Search& search_;
};

template <int kRows>
__global__ void __launch_bounds__(kThreads, kFullBlocks)
    loop_kernel(const __grid_constant__ Launch launch) {
  const int tiles = static_cast<int>(round_up(launch.search.rows, kRows) / kRows);
  for (int tile = blockIdx.x; tile < tiles * launch.group_count; tile += gridDim.x) {
    Tile<kRows>(launch, tile / tiles, int64_t{tile % tiles} * kRows).run();
  }
}

}  // namespace advmimo::cuda
