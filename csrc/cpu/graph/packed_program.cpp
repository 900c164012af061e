#include "cpu/graph/packed_program.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "cpu/panels.h"

namespace advmimo::cpu {
namespace {

// A tap, and how far its input lies past the first tap's.
using Reach = std::vector<std::pair<int, int>>;
// For each reach along an axis, the pixels that have it: their first input, and themselves.
using Reaches = std::map<Reach, std::vector<Site>>;

// Going the transposed way the taps are numbered from the last, so that their inputs rise.
Reaches reaches_along(const Axis& axis, bool transposed) {
  Reaches reaches;
  Reach reach;
  for (int pixel = 0; pixel < (transposed ? axis.inputs : axis.outputs); ++pixel) {
    reach.clear();
    int first = 0;
    for (int tap = 0; tap < axis.taps; ++tap) {
      int64_t input = int64_t{pixel} * axis.stride - axis.padding + int64_t{tap} * axis.dilation;
      if (transposed) {
        input = int64_t{pixel} + axis.padding - int64_t{axis.taps - 1 - tap} * axis.dilation;
        input = input % axis.stride ? -1 : input / axis.stride;
      }
      if (input < 0 || input >= (transposed ? axis.outputs : axis.inputs)) continue;
      if (reach.empty()) first = static_cast<int>(input);
      reach.emplace_back(tap, input - first);
    }
    reaches[reach].push_back({first, pixel});
  }
  return reaches;
}

template <class Item>
const Item* keep(const std::vector<Item>& items, Arrays& arrays) {
  Item* kept = arrays.make<Item>(items.size());
  std::copy(items.begin(), items.end(), kept);
  return kept;
}

// A convolution as the instruction goes through it.
class Packer {
 public:
  Packer(const Convolution& convolution, PackedProgram& owner)
      : c_(convolution),
        owner_(owner),
        sources_(c_.transposed ? c_.outputs : c_.inputs),
        results_(c_.transposed ? c_.inputs : c_.outputs),
        group_sources_(sources_ / c_.groups),
        group_results_(results_ / c_.groups),
        taps_(c_.axes[0].taps * c_.axes[1].taps) {}

  std::vector<Window> windows() const {
    const Axis& across = c_.axes[1];
    const int source_line = (c_.transposed ? across.outputs : across.inputs) * sources_;
    const int result_line = (c_.transposed ? across.inputs : across.outputs) * results_;
    const Reaches columns = reaches_along(across, c_.transposed);
    std::vector<Window> windows;
    for (const auto& [down, ys] : reaches_along(c_.axes[0], c_.transposed)) {
      for (const auto& [along, xs] : columns) {
        const std::vector<Run> runs = runs_of(down, along, source_line);
        std::vector<Site> sites;
        for (const Site& y : ys) {
          for (const Site& x : xs) {
            sites.push_back({y.input * source_line + x.input * sources_,
                             y.output * result_line + x.output * results_});
          }
        }
        windows.push_back({keep(runs, owner_.arrays), keep(sites, owner_.arrays),
                           static_cast<int32_t>(runs.size()), static_cast<int32_t>(sites.size())});
        const double work =
            1.0 * sites.size() * down.size() * along.size() * group_sources_ * results_;
        owner_.multiply_adds += work;
        if (sites.size() < 3) owner_.lone_multiply_adds += work;
      }
    }
    return windows;
  }

  // Each group's channels go into the widest blocks that they fill.
  void fill_blocks(const float* bias, PackedProduct& product) const {
    const int64_t terms = int64_t{taps_} * group_sources_ + 1;
    float* weights = owner_.arrays.make<float>(terms * results_);
    std::vector<Block> blocks[kBlockWidths];
    for (int first = 0, width; first < results_; first += width, weights += terms * width) {
      const int group = first / group_results_;
      width = owner_.kernels->block;
      const int end = product.depthwise ? results_ : (group + 1) * group_results_;
      while (first + width > end) width /= 2;
      for (int c = 0; c < width; ++c) weights[c] = bias ? bias[first + c] : 0.0f;
      pack_block(first, width, weights + width);
      flush_subnormals(weights, terms * width);
      owner_.finite &= all_finite(weights, terms * width);
      blocks[__builtin_ctz(width)].push_back({weights, group * group_sources_, first});
    }
    for (int w = 0; w < kBlockWidths; ++w) {
      product.blocks[w] = keep(blocks[w], owner_.arrays);
      product.block_counts[w] = static_cast<int32_t>(blocks[w].size());
    }
  }

 private:
  std::vector<Run> runs_of(const Reach& down, const Reach& along, int source_line) const {
    std::vector<Run> runs;
    for (const auto& [row, y] : down) {
      for (const auto& [column, x] : along) {
        const Run next{y * source_line + x * sources_,
                       (row * c_.axes[1].taps + column) * group_sources_, group_sources_};
        Run* last = runs.empty() ? nullptr : &runs.back();
        if (last && last->input + last->length == next.input &&
            last->term + last->length == next.term) {
          last->length += next.length;
        } else {
          runs.push_back(next);
        }
      }
    }
    return runs;
  }

  // [terms][width] for the channels from `first` on.
  void pack_block(int first, int width, float* packed) const {
    const int64_t group_inputs = c_.inputs / c_.groups;
    const double* source_gain = c_.transposed ? c_.output_gain : c_.input_gain;
    const double* result_gain = c_.transposed ? c_.input_gain : c_.output_gain;
    const int64_t source_stride = c_.transposed ? group_inputs * taps_ : taps_;
    const float* weights[kWidestBlock];
    int sources[kWidestBlock];
    for (int c = 0; c < width; ++c) {
      const int64_t result = first + c;
      sources[c] = static_cast<int>(result / group_results_ * group_sources_);
      weights[c] =
          c_.weight + taps_ * (c_.transposed ? sources[c] * group_inputs + result % group_inputs
                                             : result * group_inputs);
    }
    for (int tap = 0; tap < taps_; ++tap) {
      int64_t at = c_.transposed ? taps_ - 1 - tap : tap;
      for (int s = 0; s < group_sources_; ++s, at += source_stride, packed += width) {
        for (int c = 0; c < width; ++c) packed[c] = weights[c][at];
        for (int c = 0; (source_gain || result_gain) && c < width; ++c) {
          const double gain = (source_gain ? source_gain[sources[c] + s] : 1.0) *
                              (result_gain ? result_gain[first + c] : 1.0);
          packed[c] = static_cast<float>(gain * packed[c]);
        }
      }
    }
  }

  const Convolution& c_;
  PackedProgram& owner_;
  const int sources_, results_, group_sources_, group_results_, taps_;  // channels, and all taps
};

bool ends_in_relu(const Instruction& step) {
  const bool rectifies = step.ending == Ending::kRectify || step.ending == Ending::kRectifyBackward;
  return rectifies && step.parameter == 0;
}

// Only a guide to speed, since the products count the zeros for themselves.
bool is_rectified(Place place, const std::vector<Instruction>& earlier) {
  const auto writer = std::find_if(earlier.rbegin(), earlier.rend(), [&](const Instruction& each) {
    return each.result.offset == place.offset && each.result.on_tape == place.on_tape;
  });
  return writer != earlier.rend() && ends_in_relu(*writer);
}

}  // namespace

PackedProduct pack_product(const Convolution& convolution, const float* bias,
                           PackedProgram& owner) {
  const Packer packer(convolution, owner);
  const std::vector<Window> windows = packer.windows();
  PackedProduct product{};
  product.depthwise =
      convolution.groups == convolution.inputs && convolution.groups == convolution.outputs;
  product.windows = keep(windows, owner.arrays);
  product.window_count = static_cast<int32_t>(windows.size());
  packer.fill_blocks(bias, product);
  return product;
}

SparseProduct pack_sparse_product(const Instruction& step, PackedProgram& owner) {
  const PackedProduct& product = step.product;
  const Window* const window = product.windows;
  if (product.window_count != 1 || window->site_count != 1 || window->run_count != 1) return {};
  const bool from_relu = is_rectified(step.source, owner.instructions);
  const bool into_relu = step.ending == Ending::kRectifyBackward && ends_in_relu(step) &&
                         step.addend.offset < 0 && !step.shift;
  if (!from_relu && !into_relu) return {};

  // From the blocks, so that the weights have the same gains and rounding.
  struct Column {
    const float* bias;
    int64_t stride;
  };
  std::vector<Column> columns(step.size);
  const Run& run = *window->runs;
  const Site& site = *window->sites;
  SparseProduct sparse{nullptr, nullptr, site.input + run.input, site.output, run.length, 0};
  for (int w = 0; w < kBlockWidths; ++w) {
    for (int b = 0; b < product.block_counts[w]; ++b) {
      const Block& block = product.blocks[w][b];
      for (int c = 0; c < 1 << w; ++c, ++sparse.results) {
        columns[block.first_output + c] = {block.weights + c, 1 << w};
      }
    }
  }
  const auto weight = [&](int term, int result) {
    return columns[result].bias[(run.term + term + 1) * columns[result].stride];
  };
  const int lanes = owner.kernels->lanes;
  if (from_relu) {
    sparse.panels = pack_panels(sparse.terms, sparse.results, lanes, owner.arrays, weight,
                                [&](int result) { return *columns[result].bias; });
  } else {
    sparse.transposed_panels = pack_panels(
        sparse.results, sparse.terms, lanes, owner.arrays,
        [&](int result, int term) { return weight(term, result); }, [](int) { return 0.0f; });
  }
  return sparse;
}

// Several fill the blocks that one leaves part empty; one alone takes least of the cache.
int best_vectors(const PackedProgram& packed) {
  constexpr double kCacheBytes = 256 << 10, kLoneShare = 0.15;
  const Kernels& kernels = *packed.kernels;
  const double bytes = sizeof(float) * kernels.tile_rows * packed.program.arena_size;
  const bool several =
      bytes < kCacheBytes || packed.lone_multiply_adds > kLoneShare * packed.multiply_adds;
  return several ? kernels.tile_rows / kernels.lanes : 1;
}

}  // namespace advmimo::cpu
