// An interval and two lines for each neuron, node by node. The twin is `Crown` in
// certify/linear.py.
//
// A forward pass carries each value as an interval, and as an affine form of a few input features.
// It is cheap, and shows most neurons to lie where their curve is straight.
// Only the others get a backward pass.
//
// Rounding. A node is z = A v + b + e, where |e| is at most the model's own allowance, `rounding`.
// This code's float32 adds to that, with u = 2^-24 and each sum's relative error from its length:
//   forward   A f + b is off by forward_error * (|A| |f| + |b|), so each value's spread and radius
//             hold forward_error times the sizes of its forms and its middle
//   backward  a coefficient g on z gives g A off by backward_error * |g| |A|, which costs at most
//             backward_error * |g| |A| size; that joins the neuron's `slack`
// A sum of terms that are not negative is raised by its own relative error, and `kFloor` or
// `underflow` covers each product that may be subnormal.
#pragma once

#include "cpu/bound/backward.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// Above kSmallest, so that an error times a weight is seldom subnormal, which would be slow.
constexpr float kFloor = 0x1p-100f;

// At least the exact value of a sum of non-negative terms that took that many roundings.
ADVMIMO_INLINE Vector raised(Vector sum, int roundings) {
  return sum * (1 + 2 * kRoundoff * static_cast<float>(roundings + 1)) + kFloor;
}

ADVMIMO_INLINE float float_above(double x) {
  return static_cast<float>(x + 2 * kRoundoff * magnitude(x) + kFloor);
}

ADVMIMO_INLINE float lane_sum(Vector x) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

ADVMIMO_INLINE int stride_of(const BoundNetwork& network, int value) {
  return value ? network.nodes[value - 1].stride : network.input_stride;
}

ADVMIMO_INLINE int vector_count(int width) { return (width + kLanes - 1) / kLanes; }

ADVMIMO_INLINE void set_to(float* out, const float* values, int stride) {
  for (int v = 0; v < stride / kLanes; ++v)
    vectors(out)[v] = values ? vectors(values)[v] : Vector{};
}

inline void enter_region(const BoundNetwork& network, const InputRegion& region,
                         ValueState& input) {
  const int64_t stride = network.input_stride;
  // The centre's rounding to float32, and that of the first product.
  const auto lost = [&](int at) {
    return (network.forward_error + 2.0 * kRoundoff) * input.size[at];
  };
  double total = 0;
  for (int at = 0; at < network.inputs; ++at) {
    input.middle[at] = input.forms[at] = static_cast<float>(region.centre[at]);
    input.size[at] = float_above(magnitude(region.centre[at]) + region.radius[at]);
    input.radius[at] = input.spread[at] = float_above(region.radius[at] + lost(at));
    input.live[at] = at, input.marks[at] = kUntouched;
    total += 4.0 * input.size[at];
  }
  for (int k = 0; k < region.symbol_count; ++k) {
    const int at = region.symbols[k];
    float* const form = input.forms + (k + 1) * stride;
    set_to(form, nullptr, network.input_stride);
    form[at] = float_above(region.radius[at]);
    input.spread[at] = float_above(lost(at));
  }
  input.live_count = network.inputs, input.total = float_above(total);
}

class NodeBound {
 public:
  NodeBound(const BoundNetwork& network, const InputRegion& region, BoundState& state, int index)
      : network_(network),
        region_(region),
        state_(state),
        index_(index),
        node_(network.nodes[index]),
        value_(state.values[index + 1]),
        low_(state.low + node_.offset),
        high_(state.high + node_.offset),
        count_(vector_count(node_.width)) {}

  bool run(const Refinement& refinement) {
    if (!forward(refinement)) return false;
    int loose = 0;
    with_curve(node_.curve, [&](auto curve) { loose = list_loose(curve, refinement); });
    if (!refine(loose)) return false;
    with_curve(node_.curve, [&](auto curve) { draw_lines(curve); });
    list_live();
    return value_.total < INFINITY;
  }

 private:
  Vector& form(int64_t k, int v) const { return vectors(value_.forms + k * node_.stride)[v]; }
  float* sum(int64_t row) const { return state_.sums + row * node_.stride; }

  // How far the symbols move the neurons.
  Vector sweep(int v) const {
    Vector moved{};
    for (int k = 1; k <= region_.symbol_count; ++k) moved += magnitude(form(k, v));
    return moved;
  }

  // Leaves the forms and the spread of z in the value's arrays, and the intervals that they give.
  bool forward(const Refinement& refinement) {
    const int forms = region_.symbol_count + 1;
    set_to(value_.middle, node_.constant, node_.stride);
    set_to(value_.forms, node_.constant, node_.stride);
    set_to(value_.forms + node_.stride, nullptr, (forms - 1) * node_.stride);
    set_to(state_.sums, nullptr, 5 * node_.stride);
    double bulk = node_.bulk_constant, totals = 0;
    for (const Link* link = node_.links; link < node_.links + node_.link_count; ++link) {
      const ValueState& in = state_.values[link->value];
      const int stride = stride_of(network_, link->value);
      multiply_rows(node_, *link, in, in.middle, stride, value_.middle, forms + 1);
      multiply_forward(
          node_, *link, link->sizes, in,
          {{in.spread, in.radius, in.size, in.error}, {sum(0), sum(1), sum(2), sum(3)}, 4});
      if (link->shares) {
        multiply_forward(node_, *link, link->shares, in,
                         {{in.size, in.error}, {sum(4), sum(4)}, 2});
      }
      Wide weighted{};
      for (int v = 0; v < stride / kLanes; ++v) {
        weighted += widened(vectors(link->bulk_weights)[v]) *
                    (widened(vectors(in.size)[v]) + widened(vectors(in.error)[v]));
      }
      for (int lane = 0; lane < kLanes; ++lane) bulk += weighted[lane];
      totals += in.total;
    }
    if (!(bulk < kLargest)) return false;
    // A weight that was subnormal, times all that it meets; and each product that may be.
    const float tiny =
        float_above(2.0 * kSmallest * (totals * (forms + 1.0) + node_.terms * (forms + 4.0)));
    const float raise = 1 + 2 * network_.forward_error, whole_bulk = float_above(bulk);
    state_.underflow += 4.0 * kSmallest * node_.terms * totals;
    Vector check{};
    for (int v = 0; v < count_; ++v) {
      const auto total = [&](int row) { return vectors(sum(row))[v] * raise + tiny; };
      const Vector size = total(2), error = total(3), bias = magnitude(vectors(node_.constant)[v]);
      const Vector rounding =
          raised(vectors(node_.share)[v] * (size + error) + total(4) + error +
                     vectors(node_.rounding_constant)[v] + vectors(node_.underflow)[v] * whole_bulk,
                 6);
      const Vector lost = network_.forward_error * bias + rounding,
                   spread = raised(total(0) + lost, 4);
      const Vector centre = form(0, v), moved = raised(sweep(v), forms),
                   middle = vectors(value_.middle)[v];
      const Vector around = raised(moved + spread + 2 * kRoundoff * magnitude(centre), 4);
      const Vector radius = raised(total(1) + lost + 2 * kRoundoff * magnitude(middle), 6);
      Vector low = at_least(middle - radius, centre - around),
             high = at_most(middle + radius, centre + around);
      check += 0 * around + 0 * radius;
      if (refinement.known_low) {
        low = at_least(low, vectors(refinement.known_low + node_.offset)[v]);
        high = at_most(high, vectors(refinement.known_high + node_.offset)[v]);
      }
      vectors(low_)[v] = low, vectors(high_)[v] = at_least(high, low);
      vectors(value_.spread)[v] = spread, vectors(state_.sweep)[v] = moved;
      vectors(state_.rounding + node_.offset)[v] = rounding;
      vectors(state_.slack)[v] = raised(rounding + node_.backward_error * (size + bias), 3);
    }
    return lane_sum(check) == 0;
  }

  template <class Kind>
  int list_loose(const Kind& curve, const Refinement& refinement) const {
    const bool takes_all = refinement.last && index_ == network_.node_count - 1;
    // On a box, the forward pass of a node that reads only the input is exact.
    const bool is_exact = node_.link_count == 1 && !node_.links->value && !region_.ball_centre;
    int count = 0;
    for (int v = 0; v < count_ && (refinement.wanted || takes_all) && !is_exact; ++v) {
      const Vector low = vectors(low_)[v], high = vectors(high_)[v];
      auto is_loose =
          ~curve.is_straight(low, high) &
          (vectors(value_.spread)[v] >= refinement.close_enough * vectors(state_.sweep)[v]);
      if (node_.curve.kind != CurveKind::kKinked && node_.curve.kind != CurveKind::kIdentity) {
        // A bend that is lost in the rounding, as far down an ELU or a sigmoid, is none.
        const Intercepts around = curve.intercepts(low, high, first_slopes(curve, low, high).chord);
        is_loose &= ~(around.most - around.least < 8 * curve.rounding_error(low, high));
      }
      for (int lane = 0; lane < at_most(kLanes, node_.width - v * kLanes); ++lane) {
        state_.loose[count] = v * kLanes + lane;
        count += takes_all || is_loose[lane];
      }
    }
    return count;
  }

  bool refine(int loose) {
    for (int first = 0; first < loose; first += kTileRows / 2) {
      if (state_.cancelled(state_.context)) return false;
      const int count = at_most(loose - first, kTileRows / 2), *const neurons =
                                                                   state_.loose + first;
      double limits[kTileRows];
      with_pass(2 * count, network_, region_, state_, [&](auto pass) {
        pass.from_neurons(index_, neurons, count);
        pass.finish(limits);
      });
      for (int t = 0; t < count; ++t) {
        float &low = low_[neurons[t]], &high = high_[neurons[t]];
        // They can cross only where the region is empty, and there anything holds.
        high = at_least(at_most(high, float_above(limits[2 * t])), low);
        low = at_most(at_least(low, -float_above(limits[2 * t + 1])), high);
      }
    }
    return true;
  }

  // For a coefficient c > 0, c sigma(z) <= (c above as float32 has it) A v + c upper, even once the
  // product with A and the sum of c upper are rounded; and likewise for c < 0 with the line below.
  template <class Kind>
  void draw_lines(const Kind& curve) {
    constexpr float kSumError = (kTermsInSum + 8) * kRoundoff;
    Vector totals{};
    for (int v = 0; v < count_; ++v) {
      const Vector low = vectors(low_)[v], high = vectors(high_)[v], far = reach(low, high);
      const FirstSlopes slopes = first_slopes(curve, low, high);
      const Vector bias = vectors(node_.constant)[v];
      const Vector slack = raised(vectors(state_.slack)[v] + 2 * kRoundoff * far, 3);
      const auto moved_out = [&](Vector intercept, Vector slope, float side) {
        const Vector terms = magnitude(intercept) + magnitude(slope) * (magnitude(bias) + slack);
        return intercept + slope * bias +
               side * (magnitude(slope) * slack + kSumError * terms + kFloor);
      };
      vectors(value_.below)[v] = slopes.below, vectors(value_.above)[v] = slopes.above;
      vectors(value_.lower)[v] =
          moved_out(curve.intercepts(low, high, slopes.below).least, slopes.below, -1);
      vectors(value_.upper)[v] =
          moved_out(curve.intercepts(low, high, slopes.above).most, slopes.above, 1);

      const Intercepts range = curve.intercepts(low, high, Vector{});
      const Intercepts around = curve.intercepts(low, high, slopes.chord);
      vectors(value_.error)[v] = curve.rounding_error(low, high) + kFloor;
      vectors(value_.gap)[v] = curve.is_straight(low, high) ? Vector{} : around.most - around.least;
      totals += activate_forms(v, around, slopes.chord, range) + vectors(value_.error)[v] + far +
                magnitude(bias) + slack + 1.0f;
    }
    value_.total = 2 * lane_sum(totals);
    state_.underflow += 4.0 * kSmallest * value_.total;
  }

  // The forms go along the chord. Returns at least the sum of the sizes of what it writes.
  Vector activate_forms(int v, const Intercepts& around, Vector chord, const Intercepts& range) {
    const Vector size = reach(range.least, range.most), middle = (range.least + range.most) * 0.5f;
    const Vector radius = (range.most - range.least) * 0.5f + 2 * kRoundoff * size;
    const Vector steepness = magnitude(chord), moved = steepness * vectors(state_.sweep)[v];
    const Vector terms =
        moved + steepness * magnitude(form(0, v)) + reach(around.least, around.most);
    const Vector centre = chord * form(0, v) + (around.least + around.most) * 0.5f;
    form(0, v) = centre;
    for (int k = 1; k <= region_.symbol_count; ++k) form(k, v) *= chord;
    // The range caps the spread, which would else grow with each node.
    const Vector along =
        steepness * vectors(value_.spread)[v] + (around.most - around.least) * 0.5f;
    const Vector closest = at_most(along, radius + magnitude(centre - middle) + moved);
    const float error = network_.forward_error;
    const Vector spread = raised(closest + (error + 4 * kRoundoff) * terms, 8);
    vectors(value_.spread)[v] = spread, vectors(value_.size)[v] = size;
    vectors(value_.middle)[v] = middle,
    vectors(value_.radius)[v] = raised(radius + error * size, 4);
    return 4 * size + spread + terms;
  }

  void list_live() {
    const bool can_die = node_.curve.kind == CurveKind::kKinked && node_.curve.parameter == 0;
    int count = 0;
    for (int at = 0; at < node_.width; ++at) {
      const bool is_live = !can_die | (high_[at] > 0);
      value_.marks[at] = is_live ? kUntouched : kDead;
      value_.live[count] = at;
      count += is_live;
    }
    value_.live_count = count;
  }

  const BoundNetwork& network_;
  const InputRegion& region_;
  BoundState& state_;
  const int index_;
  const BoundNode& node_;
  ValueState& value_;
  float *const low_, *const high_;
  const int count_;  // of vectors that hold neurons
};

inline bool bound_nodes(const BoundNetwork& network, const InputRegion& region,
                        const Refinement& refinement, BoundState& state) {
  state.underflow = 0;
  enter_region(network, region, state.values[0]);
  for (int index = 0; index < network.node_count; ++index) {
    if (!NodeBound(network, region, state, index).run(refinement)) return false;
  }
  return true;
}

inline void run_trials(const BoundNetwork& network, BoundState& state) {
  for (int index = 0; index < network.node_count; ++index) {
    const BoundNode& node = network.nodes[index];
    float* const trials = state.values[index + 1].trials;
    for (int t = 0; t < kTrials; ++t) set_to(trials + t * node.stride, node.constant, node.stride);
    for (const Link* link = node.links; link < node.links + node.link_count; ++link) {
      const ValueState& in = state.values[link->value];
      multiply_rows(node, *link, in, in.trials, stride_of(network, link->value), trials, kTrials);
    }
    with_curve(node.curve, [&](auto curve) {
      for (int t = 0; t < kTrials; ++t) {
        Vector* const row = vectors(trials + t * node.stride);
        for (int v = 0; v < vector_count(node.width); ++v) row[v] = curve.at(row[v]).value;
      }
    });
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
