#include "cpu/bound/packed_network.h"

#include <algorithm>
#include <cmath>

namespace advmimo::cpu {
namespace {

// Shares within this of one multiple of a row's sizes are taken for that multiple, which saves a
// product. Only weights that cancelled as layers were folded are farther off.
constexpr double kNearlyProportional = 1.01;
// The cast of a weight and of the constant, a slope's product, and the steps that use the error.
constexpr int kFurtherRoundings = 8;

// 0 stays 0, so that padding and absent weights add nothing.
float above(double size) {
  return size == 0 ? 0 : static_cast<float>(size * (1 + 2 * kRoundoff) + 2 * kSmallest);
}

float relative_error(int64_t roundings) {
  return above(std::expm1(static_cast<double>(roundings + kFurtherRoundings) * kRoundoff));
}

}  // namespace

PackedNetwork::PackedNetwork(int inputs, const std::vector<GivenNode>& nodes,
                             const Kernels& kernels)
    : kernels(kernels) {
  network.inputs = inputs;
  network.input_stride = static_cast<int>(round_up(inputs, kernels.tile_rows));
  for (const GivenNode& node : nodes) add(node);
  network.nodes = nodes_.data();
  network.node_count = static_cast<int>(nodes_.size());
  count_roundings();
}

// Calls visit(output, input, the entry's place).
template <class Visit>
void PackedNetwork::for_each_entry(const GivenLink& link, int outputs, const Visit& visit) const {
  const int64_t inputs = width_of(link.value);
  for (int output = 0; output < outputs; ++output) {
    if (link.row_starts) {
      for (int64_t at = link.row_starts[output]; at < link.row_starts[output + 1]; ++at) {
        visit(output, link.columns[at], at);
      }
    } else {
      for (int64_t input = 0; input < inputs; ++input)
        visit(output, input, output * inputs + input);
    }
  }
}

float* PackedNetwork::rounded_up(const double* values, int count, int stride) {
  float* const array = arrays_.zeros<float>(stride);
  std::transform(values, values + count, array, above);
  return array;
}

void PackedNetwork::add(const GivenNode& given) {
  BoundNode node{};
  node.width = given.width;
  node.stride = static_cast<int>(round_up(given.width, kernels.tile_rows));
  node.offset = network.neurons;
  network.neurons += node.stride;
  node.curve = given.curve;
  float* const constant = arrays_.zeros<float>(node.stride);
  std::copy_n(given.constant, node.width, constant);
  node.constant = constant;
  node.rounding_constant = rounded_up(given.rounding_constant, node.width, node.stride);
  node.underflow = rounded_up(given.underflow, node.width, node.stride);
  node.bulk_constant = given.bulk_constant;

  std::vector<double> least(node.width, INFINITY), most(node.width, 0);
  for (const GivenLink& link : given.links) {
    for_each_entry(link, node.width, [&](int output, int64_t, int64_t at) {
      if (link.shares[at] == 0 && link.weights[at] == 0) return;
      const double ratio = link.shares[at] / std::abs(link.weights[at]);
      least[output] = std::min(least[output], ratio), most[output] = std::max(most[output], ratio);
    });
  }
  const bool is_proportional =
      std::equal(least.begin(), least.end(), most.begin(), [](double low, double high) {
        return high <= kNearlyProportional * low && std::isfinite(high);
      });
  node.share = rounded_up(most.data(), is_proportional ? node.width : 0, node.stride);

  std::vector<Link>& links = links_.emplace_back();
  for (const GivenLink& link : given.links) links.push_back(pack(link, node, !is_proportional));
  node.links = links.data();
  node.link_count = static_cast<int>(links.size());
  nodes_.push_back(node);
}

Link PackedNetwork::pack(const GivenLink& given, const BoundNode& node, bool keeps_shares) {
  const int inputs = width_of(given.value);
  const int64_t count =
      given.row_starts ? given.row_starts[node.width] : int64_t{inputs} * node.stride;
  float *const weights = arrays_.zeros<float>(count), *const sizes = arrays_.zeros<float>(count);
  float* const shares = keeps_shares ? arrays_.zeros<float>(count) : nullptr;
  for_each_entry(given, node.width, [&](int output, int64_t input, int64_t at) {
    const int64_t place = given.row_starts ? at : input * node.stride + output;
    weights[place] = static_cast<float>(given.weights[at]);
    sizes[place] = above(std::abs(given.weights[at]));
    if (shares) shares[place] = above(given.shares[at]);
  });
  multiply_adds += count;
  Link link{given.value,
            weights,
            sizes,
            shares,
            nullptr,
            nullptr,
            rounded_up(given.bulk_weights, inputs, stride_of(given.value))};
  if (given.row_starts) {
    int64_t* const row_starts = arrays_.make<int64_t>(node.width + 1);
    int32_t* const columns = arrays_.make<int32_t>(count);
    std::copy_n(given.row_starts, node.width + 1, row_starts);
    std::copy_n(given.columns, count, columns);
    link.row_starts = row_starts, link.columns = columns;
  }
  return link;
}

// A term of a dense sum is rounded within its run of kTermsInSum, and then once for each run that
// is added. A term of a sparse one is rounded once for each term of its row or column.
void PackedNetwork::count_roundings() {
  const auto in_runs = [](int64_t terms) {
    return std::min<int64_t>(terms, kTermsInSum) + terms / kTermsInSum + 1;
  };
  std::vector<int64_t> backward(nodes_.size() + 1);
  for (BoundNode& node : nodes_) {
    int64_t forward = 0, terms = node.width;
    for (const Link* link = node.links; link < node.links + node.link_count; ++link) {
      const int inputs = width_of(link->value);
      terms += inputs;
      if (!link->row_starts) {
        forward += in_runs(inputs) + 1, backward[link->value] += in_runs(node.width);
        continue;
      }
      std::vector<int64_t> in_column(inputs);
      int64_t longest = 0;
      for (int output = 0; output < node.width; ++output) {
        longest = std::max(longest, link->row_starts[output + 1] - link->row_starts[output]);
      }
      for (int64_t at = 0; at < link->row_starts[node.width]; ++at) ++in_column[link->columns[at]];
      forward += longest + 2;
      backward[link->value] += *std::max_element(in_column.begin(), in_column.end());
    }
    network.forward_error = std::max(network.forward_error, relative_error(forward));
    node.terms = above(static_cast<double>(terms));
  }
  for (BoundNode& node : nodes_) {
    int64_t most = 0;
    for (int l = 0; l < node.link_count; ++l) most = std::max(most, backward[node.links[l].value]);
    node.backward_error = relative_error(most);
  }
}

BoundMemory::BoundMemory(const PackedNetwork& packed, int most_symbols, Watch& watch)
    : values_(packed.network.node_count + 1) {
  const int64_t tile = packed.kernels.tile_rows, neurons = packed.network.neurons;
  const auto floats = [&](int64_t count) { return arrays_.zeros<float>(count); };
  int64_t widest = 0;
  for (size_t index = 0; index < values_.size(); ++index) {
    ValueState& v = values_[index];
    const int64_t stride = packed.stride_of(static_cast<int>(index));
    widest = std::max(widest, stride);
    for (float** array : {&v.radius, &v.spread, &v.size, &v.error, &v.below, &v.above, &v.lower,
                          &v.upper, &v.gap}) {
      *array = floats(stride);
    }
    v.middle = floats((most_symbols + 2) * stride), v.forms = v.middle + stride;
    v.trials = floats(kTrials * stride);
    v.coefficients = arrays_.make<float>(stride * tile);
    v.live = arrays_.make<int>(stride), v.touched = arrays_.make<int>(stride);
    v.marks = arrays_.zeros<uint8_t>(stride);
  }
  state.values = values_.data();
  state.low = floats(neurons), state.high = floats(neurons), state.rounding = floats(neurons);
  state.slack = floats(widest), state.sweep = floats(widest), state.sums = floats(5 * widest);
  state.scaled = arrays_.make<float>(widest * tile), state.loose = arrays_.make<int>(widest);
  state.blame = floats(most_symbols * tile);
  state.cancelled = [](void* context) { return static_cast<Watch*>(context)->cancelled(); };
  state.context = &watch;
}

}  // namespace advmimo::cpu
