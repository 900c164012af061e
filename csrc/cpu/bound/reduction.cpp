#include "cpu/bound/reduction.h"

#include <algorithm>
#include <cmath>

#include "cpu/packing.h"

namespace advmimo::cpu {
namespace {

// A neuron is saturated if its output varies by less than this, of its size and of its input.
constexpr double kSaturated = 0x1p-15;
// Beyond a sum's: the weight's own, the slope's product and the multiplier's sum, and one to spare.
constexpr int kFurtherRoundings = 4;
// The work of a pass for each number that it goes through, in multiply-adds.
constexpr double kWorkOfNeuron = 12;

// What float32 cannot hold becomes NaN, which a conversion would not promise.
float narrowed(double x) { return std::abs(x) < kLargest ? static_cast<float>(x) : NAN; }

float rounded_up(double x) {
  const float near = narrowed(x);
  return near < x ? near + std::max(2 * kRoundoff * std::abs(near), kSmallest) : near;
}

}  // namespace

ReducedNetwork::ReducedNetwork(const BranchingJob& job, int64_t row, int block)
    : job_(job), row_(row) {
  const int count = static_cast<int>(job.nodes.size());
  outputs_.resize(count), kept_.resize(count), matrices_.resize(count);
  int places = 0;
  for (int k = 0; k < count; ++k) {
    k ? choose_neurons(k) : choose_features();
    const int width = static_cast<int>(kept_[k].size());
    nodes_.push_back({places, width, &job.nodes[k].curve, nullptr, 0, 0});
    places += static_cast<int>(round_up(width, kPlaceUnit));
    matrix_count_ += static_cast<int>(job.nodes[k].matrices.size());
  }
  constant_.resize(places), margin_.resize(places), root_.resize(int64_t{kCaseFields} * places);
  for (int k = 0; k < count; ++k) add_node(k, block);
  for (int k = 0; k < count - 1; ++k) {
    const int64_t start = row * job.nodes[k].width;
    for (int n = 0, place = nodes_[k].first; n < nodes_[k].width; ++n, ++place) {
      root_[kLow * places + place] = -rounded_up(-job.nodes[k].low[start + kept_[k][n]]);
      root_[kHigh * places + place] = rounded_up(job.nodes[k].high[start + kept_[k][n]]);
    }
  }
  set_costs();
  // An operation loses at most kSmallest of a weight, which multiplies a number of known size;
  // or of a square, which the ball's multiplier does.
  const double operations = 2.0 * places * (matrix_count_ + 1) + 64;
  const float underflow = rounded_up(kSmallest * operations * (total_size_ + 0x1p60));
  view_ = {nodes_.data(),  count,     places,       constant_.data(),
           margin_.data(), underflow, job.has_ball, job.needs_all};
  for (const std::vector<float>* each : {&constant_, &margin_, &root_}) {
    is_finite_ &= all_finite(each->data(), static_cast<int64_t>(each->size()));
  }
  is_finite_ &= std::isfinite(underflow);
}

void ReducedNetwork::choose_features() {
  const BranchingNode& node = job_.nodes[0];
  for (int i = 0; i < node.width; ++i) {
    const int64_t at = row_ * node.width + i;
    const int column = job_.scale[at] != 0 ? static_cast<int>(kept_[0].size()) : -1;
    const double size = rounded_up(std::max(-node.low[at], node.high[at]));
    outputs_[0].push_back({column, job_.centre[at], job_.scale[at], 0, size});
    if (column >= 0) kept_[0].push_back(i), total_size_ += size;
  }
}

void ReducedNetwork::choose_neurons(int k) {
  const BranchingNode& node = job_.nodes[k];
  const bool is_goal = k + 1 == static_cast<int>(job_.nodes.size());
  for (int n = 0; n < node.width; ++n) {
    const int64_t at = row_ * node.width + n;
    const double least = is_goal ? 0 : node.least[at], most = is_goal ? 0 : node.most[at];
    const double size = std::max(-least, most);
    if (!is_goal && most - least <= kSaturated * std::min(size, node.high[at] - node.low[at])) {
      outputs_[k].push_back({-1, (least + most) / 2, 0, (most - least) / 2, 0});
    } else {
      outputs_[k].push_back({static_cast<int>(kept_[k].size()), 0, 1, 0, size});
      kept_[k].push_back(n), total_size_ += size;
    }
  }
}

void ReducedNetwork::add_node(int k, int block) {
  const BranchingNode& source = job_.nodes[k];
  CaseNode& node = nodes_[k];
  std::vector<Sums> sums(node.width);
  // In a backward pass, the roundings of a term on its way into an input's weight.
  int64_t roundings = 0, terms = 8;
  for (const BranchingMatrix& each : source.matrices) {
    CaseMatrix& matrix = matrices_[k].emplace_back(reduce(each, k, sums));
    pack(matrix, node.width, block);
    terms += job_.nodes[each.input].width;
    // A sparse product adds onto what the input's other readers have left, and they onto it.
    int64_t added = matrix_count_ + kFurtherRoundings;
    for (size_t reader = each.input + 1; reader < job_.nodes.size(); ++reader) {
      for (const BranchingMatrix& other : job_.nodes[reader].matrices) {
        if (other.input == each.input) added += nodes_[reader].width;
      }
    }
    roundings = std::max(roundings, added);
  }
  node.matrices = matrices_[k].data();
  node.matrix_count = static_cast<int>(matrices_[k].size());
  const double share_lost = std::expm1(roundings * double{kRoundoff});
  for (int n = 0; k && n < node.width; ++n) {
    const int index = kept_[k][n];
    const Sums& own = sums[n];
    const double constant = source.constant[index] + own.constant;
    const double error = source.rounding[row_ * source.width + index] + own.error +
                         share_lost * own.product_size + kRoundoff * std::abs(constant);
    const double in_float64 =
        terms * 0x1p-50 * (std::abs(source.constant[index]) + own.constant_size + error);
    constant_[node.first + n] = narrowed(constant);
    margin_[node.first + n] = rounded_up(error + in_float64 + kSmallest * (total_size_ + 1));
    total_size_ += own.product_size;
  }
}

CaseMatrix ReducedNetwork::reduce(const BranchingMatrix& source, int k, std::vector<Sums>& sums) {
  const std::vector<Output>& inputs = outputs_[source.input];
  const int64_t width = job_.nodes[source.input].width, outputs = nodes_[k].width;
  const double* const values = source.weights + row_ * source.row_stride;
  const int64_t room =
      source.starts ? source.starts[job_.nodes[k].width] : outputs * nodes_[source.input].width;
  int64_t* const starts = arrays_.make<int64_t>(outputs + 1);
  int32_t* const columns = arrays_.make<int32_t>(room);
  float* const weights = arrays_.make<float>(room);
  int64_t count = starts[0] = 0;
  for (int64_t n = 0; n < outputs; ++n) {
    const int64_t index = kept_[k][n], first = source.starts ? source.starts[index] : index * width;
    const int64_t end = source.starts ? source.starts[index + 1] : first + width;
    Sums own = sums[n];
    for (int64_t at = first; at < end; ++at) {
      const Output& input = inputs[source.starts ? source.columns[at] : at - first];
      const double weight = values[at], scaled = weight * input.scale;
      own.constant += weight * input.centre;
      own.constant_size += std::abs(weight * input.centre);
      own.error += std::abs(weight) * input.error;
      if (input.column < 0 || weight == 0) continue;
      own.product_size += std::abs(scaled) * input.size;
      columns[count] = input.column;
      weights[count++] = narrowed(scaled);
    }
    sums[n] = own;
    starts[n + 1] = count;
  }
  is_finite_ &= all_finite(weights, count);
  return {source.input, starts, columns, weights, nullptr, nullptr};
}

// The dense product is about four times as fast a term as the sparse one.
void ReducedNetwork::pack(CaseMatrix& matrix, int outputs, int block) {
  const int inputs = nodes_[matrix.input].width;
  if (4 * matrix.starts[outputs] <= int64_t{inputs} * outputs) return;
  std::vector<float> dense(int64_t{inputs} * outputs);
  for (int64_t n = 0; n < outputs; ++n) {
    for (int64_t at = matrix.starts[n]; at < matrix.starts[n + 1]; ++at) {
      dense[n * inputs + matrix.columns[at]] = matrix.weights[at];
    }
  }
  const Layer layer{dense.data(), nullptr, inputs, outputs, Activation::kNone, 0};
  PackedLayer packed{};
  pack_forward(layer, block, arrays_, packed);
  pack_backward(layer, block, arrays_, packed);
  matrix.forward = packed.forward, matrix.backward = packed.backward;
}

void ReducedNetwork::set_costs() {
  double before = 1;
  for (CaseNode& node : nodes_) {
    node.cost = static_cast<float>(before);
    before += kWorkOfNeuron * node.width;
    for (int m = 0; m < node.matrix_count; ++m) {
      const CaseMatrix& matrix = node.matrices[m];
      before += static_cast<double>(matrix.starts[node.width]) * (matrix.backward ? 1 : 4);
    }
  }
  for (CaseNode& node : nodes_) node.cost /= static_cast<float>(before);
}

}  // namespace advmimo::cpu
