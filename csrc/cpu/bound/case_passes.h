// The backward passes over a tile of cases: all that a limit's soundness rests on.
//
// Write a neuron as z = p + b + e, with p its product. For a weight c on its output, a line
// (s, t) on the side that c's sign picks, and a multiplier m on the end of its interval,
//
//   c sigma(z) <= c (s z + t) + m (z - end) = (c s + m) (p + e) + c (s b + t) + m (b - end).
//
// Whatever float32 makes of c is the weight, exactly; its error is charged to the node that made
// it. So (|c s| + |m|) times the neuron's margin covers e, and the rounding of c s + m and of its
// product with the matrices. The other terms are added 8 neurons at a time in float32 and then in
// float64, so each goes through fewer than kTermRoundings. An overflow leaves no finite sum.
#pragma once

#include "cpu/bound/case_products.h"
#include "cpu/bound/case_region.h"

namespace advmimo::cpu::ADVMIMO_ISA {

template <int kUsed>
class CasePasses {
 public:
  explicit CasePasses(const CaseTile& tile) : tile_(tile), net_(*tile.network) {
    for (int place = 0; place < net_.places; ++place) {
      for (int v = 0; v < kUsed; ++v) pending_[place][v] = Vector{};
    }
  }

 protected:
  Feature* field(CaseField which) const {
    return features(tile_.cases) + int64_t{which} * net_.places;
  }
  Feature* take_scratch() {
    if (scratch_taken_ == kCaseScratchFields) __builtin_trap();
    return features(tile_.scratch) + scratch_taken_++ * net_.places;
  }

  // Chooses a neuron's lines for its interval. Their slopes are also where tuning starts.
  template <class Kind>
  ADVMIMO_INLINE void relax(const Kind& curve, int place) {
    for (int v = 0; v < kUsed; ++v) {
      const Vector low = low_[place][v], high = high_[place][v];
      const FirstSlopes slopes = first_slopes(curve, low, high);
      const Intercepts below = curve.intercepts(low, high, slopes.below),
                       above = curve.intercepts(low, high, slopes.above);
      below_[place][v] = slopes.below;
      above_[place][v] = slopes.above;
      lower_[place][v] = offset(place, slopes.below, below.least, splat<Vector>(-1.0f));
      upper_[place][v] = offset(place, slopes.above, above.most, splat<Vector>(1.0f));
      const auto is_straight = curve.is_straight(low, high),
                 is_convex = slopes.above == slopes.chord;
      const Vector gap = is_convex ? above.most - above.least : below.most - below.least;
      gap_[place][v] = is_straight ? Vector{} : gap;
      bend_[place][v] = is_convex ? above.where_least : below.where_most;
      const Vector first = curve.at(low).slope, last = curve.at(high).slope;
      const Vector least = at_most(at_most(first, last), at_most(slopes.below, slopes.above));
      const Vector most = at_least(at_least(first, last), at_least(slopes.below, slopes.above));
      least_slope_[place][v] = is_straight ? slopes.chord : least;
      most_slope_[place][v] = is_straight ? slopes.chord : most;
    }
  }

  // The most of `sign` times a neuron's z, by the chosen lines; +inf if there is no bound.
  void bound_neuron(int node, int neuron, float sign, Feature& most) {
    const int place = net_.nodes[node].first + neuron;
    Feature factor;
    Totals totals;
    for (int v = 0; v < kUsed; ++v) {
      factor[v] = splat<Vector>(sign);
      totals.part[v] = sign * offset(place, splat<Vector>(1.0f), Vector{}, factor[v]);
    }
    for (int m = 0; m < net_.nodes[node].matrix_count; ++m) {
      const CaseMatrix& matrix = net_.nodes[node].matrices[m];
      add_row<kUsed>(matrix, neuron, factor, pending_ + net_.nodes[matrix.input].first);
      tile_.reached[matrix.input] = true;
    }
    for (int k = node - 1; k > 0; --k) {
      if (!tile_.reached[k]) continue;
      pass_through(k, totals, [&](int at, int v, Vector weight, Vector& sum) {
        const auto is_above = weight > Vector{};
        sum = multiply_add(weight, is_above ? upper_[at][v] : lower_[at][v], sum);
        return weight * (is_above ? above_[at][v] : below_[at][v]);
      });
    }
    finish(totals, nullptr, most);
  }

  // The most of the goal, by the tuned lines and multipliers, which it keeps for the way forward.
  void bound_goal(Feature& most) {
    Totals totals;
    pass_through(net_.node_count - 1, totals, [&](int at, int v, Vector, Vector& sum) {
      const Vector one = splat<Vector>(1.0f);
      sum = multiply_add(multiplier_[at][v], offset(at, one, Vector{}, one), sum);
      return multiplier_[at][v];
    });
    for (int k = net_.node_count - 2; k > 0; --k) {
      with_curve(*net_.nodes[k].curve, [&](const auto& curve) {
        pass_through(k, totals, [&](int at, int v, Vector weight, Vector& sum) {
          return through_tuned_line(curve, at, v, weight, sum);
        });
      });
    }
    finish(totals, value_, most);
  }

  const CaseTile& tile_;
  const CaseNetwork& net_;
  int64_t scratch_taken_ = 0;
  Feature *const low_ = field(kLow), *const high_ = field(kHigh);
  Feature *const shift_below_ = field(kShiftBelow), *const shift_above_ = field(kShiftAbove);
  Feature* const multiplier_ = field(kMultiplier);
  // Of the chosen lines: how far the curve is from its chord, and where; the range of its
  // slopes; and the lines' own.
  Feature *const gap_ = take_scratch(), *const bend_ = take_scratch();
  Feature *const least_slope_ = take_scratch(), *const most_slope_ = take_scratch();
  Feature *const below_ = take_scratch(), *const above_ = take_scratch();
  // Of the last pass: the weight on each feature. Of the goal's: on each output too, with the line
  // that it took, where that touches the curve, and the features' values at the worst point.
  Feature *const weight_ = take_scratch(), *const slope_ = take_scratch();
  Feature *const intercept_ = take_scratch(), *const touch_ = take_scratch();
  Feature* const value_ = take_scratch();

 private:
  static constexpr int kNeuronsAtOnce = 8;
  static constexpr float kTermRoundings = 2 * kNeuronsAtOnce + 16;

  struct Totals {
    Vector part[kUsed] = {};
    Wide whole[kUsed] = {};

    ADVMIMO_INLINE void carry() {
      for (int v = 0; v < kUsed; ++v) {
        whole[v] += __builtin_convertvector(part[v], Wide);
        part[v] = Vector{};
      }
    }
  };

  // s b + t, moved to one `side` (+1 or -1) by all that its term can be off.
  ADVMIMO_INLINE Vector offset(int place, Vector slope, Vector intercept, Vector side) const {
    const Vector shift = slope * net_.constant[place];
    const Vector margin = magnitude(slope) * net_.margin[place];
    const Vector size = magnitude(shift) + magnitude(intercept) + margin;
    return shift + intercept + side * (margin + kTermRoundings * kRoundoff * size + 4 * kSmallest);
  }

  template <class Kind>
  ADVMIMO_INLINE Vector through_tuned_line(const Kind& curve, int at, int v, Vector weight,
                                           Vector& sum) {
    const auto is_above = weight > Vector{};
    const Vector one = splat<Vector>(1.0f), low = low_[at][v], high = high_[at][v];
    const Vector shift = is_above ? shift_above_[at][v] : shift_below_[at][v];
    const Vector least = least_slope_[at][v], most = most_slope_[at][v];
    const Vector first = is_above ? above_[at][v] : below_[at][v];
    const Vector slope = flushed(clamped(first + shift * (most - least), least, most));
    const Intercepts found = curve.intercepts(low, high, slope);
    const Vector intercept = is_above ? found.most : found.least, beta = multiplier_[at][v];
    weight_[at][v] = weight;
    slope_[at][v] = slope;
    intercept_[at][v] = intercept;
    touch_[at][v] = is_above ? found.where_most : found.where_least;
    sum = multiply_add(weight, offset(at, slope, intercept, is_above ? one : -one), sum);
    const auto is_low = beta > Vector{};
    sum = multiply_add(beta, offset(at, one, is_low ? -low : -high, is_low ? one : -one), sum);
    return multiply_add(weight, slope, beta);
  }

  // Takes the pending weights on a node's outputs to its inputs. line(place, v, weight, sum) adds
  // a neuron's terms to the sum, and gives the weight on its product.
  template <class Line>
  ADVMIMO_INLINE void pass_through(int k, Totals& totals, const Line& line) {
    const CaseNode& node = net_.nodes[k];
    Feature *const pending = pending_, *const product = product_;
    for (int neuron = 0, at = node.first; neuron < node.width; ++neuron, ++at) {
      if (neuron % kNeuronsAtOnce == 0) totals.carry();
      ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
        product[neuron][v] = line(at, v, pending[at][v], totals.part[v]);
        pending[at][v] = Vector{};
      }
    }
    tile_.reached[k] = false;
    for (int m = 0; m < node.matrix_count; ++m) {
      const CaseNode& input = net_.nodes[node.matrices[m].input];
      add_backward<kUsed>(node.matrices[m], input.width, node.width, product,
                          pending + input.first);
      tile_.reached[node.matrices[m].input] = true;
    }
  }

  void finish(Totals& totals, Feature* point, Feature& most) {
    const int width = net_.nodes[0].width;
    totals.carry();
    for (int v = 0; v < kUsed; ++v) {
      const Vector inputs = CaseRegion{low_, high_, width, v, net_.has_ball}.most(pending_, point);
      const Vector rest = __builtin_convertvector(totals.whole[v], Vector);
      const Vector size = magnitude(inputs) + magnitude(rest);
      const Vector sum = inputs + rest + (4 * kRoundoff * size + net_.underflow);
      most[v] = size < splat<Vector>(kLargest) ? sum : splat<Vector>(INFINITY);
    }
    for (int i = 0; i < width; ++i) {
      for (int v = 0; v < kUsed; ++v) {
        weight_[i][v] = pending_[i][v];
        pending_[i][v] = Vector{};
      }
    }
  }

  // The chosen lines' offsets.
  Feature *const lower_ = take_scratch(), *const upper_ = take_scratch();
  // Weights that wait on each output, all 0 between passes; and those on one node's products.
  Feature *const pending_ = take_scratch(), *const product_ = take_scratch();
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
