// The backward linear bound (CROWN) of a tile of linear functions, which lie along the lanes.
//
// Coefficients are float32, and whatever they come out as, the bound holds: `draw_lines` has put
// into each neuron's intercepts the most that the roundings of its coefficient can cost.
#pragma once

#include "cpu/bound/lines.h"
#include "cpu/bound/products.h"

namespace advmimo::cpu::ADVMIMO_ISA {

ADVMIMO_INLINE Wide widened(Vector x) { return __builtin_convertvector(x, Wide); }

template <int kUsed>
class BackwardPass {
 public:
  BackwardPass(const BoundNetwork& network, const InputRegion& region, BoundState& state)
      : network_(network), region_(region), state_(state) {
    for (Wide& each : constants_) each = Wide{} + state.underflow;
    for (Wide& each : plain_) each = Wide{} + INFINITY;
  }

  // Lane 2 t is neuron[t] of the node before its activation, and lane 2 t + 1 is its negative.
  void from_neurons(int index, const int* neurons, int count) {
    const BoundNode& node = network_.nodes[index];
    Feature* const scaled = features(state_.scaled);
    for (int t = 0; t < count; ++t) {
      for (int v = 0; v < kUsed; ++v) scaled[t][v] = Vector{};
      const double constant = node.constant[neurons[t]], slack = state_.slack[neurons[t]];
      const int v = 2 * t / kLanes, lane = 2 * t % kLanes;
      scaled[t][v][lane] = 1, scaled[t][v][lane + 1] = -1;
      constants_[v][lane] += slack + constant, constants_[v][lane + 1] += slack - constant;
    }
    through_links(node, neurons, count);
    through_nodes(index - 1, 0, false);
  }

  // `weights` is [count][outputs], on the last value.
  void from_outputs(const double* weights, int count, bool blames) {
    const int last = network_.node_count - 1;
    const int64_t outputs = network_.nodes[last].width;
    ValueState& value = state_.values[last + 1];
    for (int at = 0; at < value.live_count; ++at) {
      const int output = value.live[at];
      for (int f = 0; f < count; ++f) {
        const double weight = weights[f * outputs + output];
        if (weight == 0) continue;
        const float rounded = static_cast<float>(weight);
        touch<kUsed>(value, output)[f / kLanes][f % kLanes] = rounded;
        constants_[f / kLanes][f % kLanes] += 2 * magnitude(weight - rounded) * value.size[output];
      }
    }
    for (int k = 0; blames && k < region_.symbol_count; ++k) {
      for (int v = 0; v < kUsed; ++v) features(state_.blame)[k][v] = Vector{};
    }
    stop_at_ranges();
    through_nodes(last, last, blames);
    stop_at_ranges();
    through_nodes(last - 1, 0, blames);
  }

  double constant(int f) const { return constants_[f / kLanes][f % kLanes]; }

  // The most of each function over the region, in float64; it ends the pass. A coefficient that
  // overflowed leaves an infinity of either sign or a NaN, so all of those mean no bound.
  void finish(double (&limits)[kTileRows]) {
    ValueState& input = state_.values[0];
    const double lost = (network_.inputs + 8) * 0x1p-52;
    for (int v = 0; v < kUsed; ++v) {
      Wide in_box{}, in_ball{}, squares{};
      for (int t = 0; t < input.touched_count; ++t) {
        const int feature = input.touched[t];
        const Vector own = features(input.coefficients)[feature][v];
        const Wide slope = widened(own), size = widened(magnitude(own));
        const double centre = region_.centre[feature], radius = region_.radius[feature];
        in_box += slope * centre + size * (radius + lost * (magnitude(centre) + radius));
        if (!region_.ball_centre) continue;
        const double middle = region_.ball_centre[feature];
        const Wide scaled = slope * region_.ball_radius[feature];
        in_ball += slope * middle + size * (lost * magnitude(middle));
        squares += scaled * scaled;
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        double most = in_box[lane];
        if (region_.ball_centre) {
          most = at_most(most, in_ball[lane] + __builtin_sqrt(squares[lane]) * (1 + lost));
        }
        most += constants_[v][lane];
        limits[v * kLanes + lane] =
            magnitude(most) < INFINITY ? at_most(most, plain_[v][lane]) : INFINITY;
      }
    }
    forget(input);
  }

 private:
  static void forget(ValueState& value) {
    for (int t = 0; t < value.touched_count; ++t) value.marks[value.touched[t]] = kUntouched;
    value.touched_count = 0;
  }

  // The bound from the values' own ranges, which is the tighter where intervals are wide.
  void stop_at_ranges() {
    for (int v = 0; v < kUsed; ++v) {
      Wide most = constants_[v];
      for (const ValueState* value = state_.values; value <= state_.values + network_.node_count;
           ++value) {
        for (int t = 0; t < value->touched_count; ++t) {
          const int at = value->touched[t];
          const Vector own = features(value->coefficients)[at][v];
          most += widened(own) * double{value->middle[at]} +
                  widened(magnitude(own)) * double{value->radius[at]};
        }
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        if (most[lane] < plain_[v][lane]) plain_[v][lane] = most[lane];
      }
    }
  }

  void through_nodes(int latest, int earliest, bool blames) {
    for (int index = latest; index >= earliest; --index) {
      ValueState& value = state_.values[index + 1];
      if (!value.touched_count) continue;
      if (blames) blame(network_.nodes[index], value);
      through_lines(value);
      through_links(network_.nodes[index], value.touched, value.touched_count);
      forget(value);
    }
  }

  void through_links(const BoundNode& node, const int* terms, int count) {
    for (const Link* link = node.links; link < node.links + node.link_count; ++link) {
      multiply_backward<kUsed>(node, *link, terms, count, features(state_.scaled),
                               state_.values[link->value]);
    }
  }

  // A rising coefficient takes the line above, and a falling one the line below.
  void through_lines(const ValueState value) {
    Feature* const scaled = features(state_.scaled);
    for (int done = 0; done < value.touched_count; done += kTermsInSum) {
      Vector sums[kUsed] = {};
      for (int t = done; t < at_most(value.touched_count, done + kTermsInSum); ++t) {
        const int at = value.touched[t];
        const Vector below = splat<Vector>(value.below[at]), above = splat<Vector>(value.above[at]);
        const Vector lower = splat<Vector>(value.lower[at]), upper = splat<Vector>(value.upper[at]);
        ADVMIMO_UNROLL for (int v = 0; v < kUsed; ++v) {
          const Vector own = features(value.coefficients)[at][v];
          const auto rises = own > Vector{};
          sums[v] = multiply_add(own, rises ? upper : lower, sums[v]);
          scaled[t][v] = own * (rises ? above : below);
        }
      }
      for (int v = 0; v < kUsed; ++v) constants_[v] += widened(sums[v]);
    }
  }

  // Shares out each neuron's slack among the symbols, by how far each one moves the neuron.
  void blame(const BoundNode& node, const ValueState& value) {
    for (int t = 0; t < value.touched_count; ++t) {
      const int at = value.touched[t];
      if (value.gap[at] == 0) continue;
      const auto pull = [&](int64_t k) {
        return magnitude(value.forms[(k + 1) * node.stride + at]);
      };
      float pulls = kSmallest;
      for (int k = 0; k < region_.symbol_count; ++k) pulls += pull(k);
      for (int v = 0; v < kUsed; ++v) {
        const Vector slack = magnitude(features(value.coefficients)[at][v]) * value.gap[at];
        for (int k = 0; k < region_.symbol_count; ++k) {
          features(state_.blame)[k][v] += slack * (pull(k) / pulls);
        }
      }
    }
  }

  const BoundNetwork& network_;
  const InputRegion& region_;
  BoundState& state_;
  Wide constants_[kUsed], plain_[kUsed];
};

// Calls body(a pass with as few vectors as hold that many functions).
template <class Body>
ADVMIMO_INLINE void with_pass(int functions, const BoundNetwork& network, const InputRegion& region,
                              BoundState& state, const Body& body) {
  if (functions <= kLanes) return body(BackwardPass<1>(network, region, state));
  if (functions <= 2 * kLanes) return body(BackwardPass<2>(network, region, state));
  body(BackwardPass<kVectors>(network, region, state));
}

inline void find_planes(const BoundNetwork& network, const InputRegion& region, const PlaneJob& job,
                        BoundState& state) {
  const int64_t outputs = network.nodes[network.node_count - 1].width, inputs = network.inputs;
  const ValueState& input = state.values[0];
  for (int first = 0; first < job.count && !state.cancelled(state.context); first += kTileRows) {
    const int count = at_most(job.count - first, kTileRows);
    with_pass(count, network, region, state, [&](auto pass) {
      pass.from_outputs(job.weights + first * outputs, count, job.blame);
      for (int f = 0; f < count; ++f) {
        for (int64_t at = 0; at < inputs; ++at) {
          job.slopes[(first + f) * inputs + at] =
              input.marks[at] == kTouched ? input.coefficients[at * kTileRows + f] : 0;
        }
        for (int k = 0; job.blame && k < region.symbol_count; ++k) {
          job.blame[(first + f) * region.symbol_count + k] = state.blame[k * kTileRows + f];
        }
      }
      double limits[kTileRows];
      pass.finish(limits);
      for (int f = 0; f < count; ++f) {
        job.limits[first + f] = limits[f];
        job.constants[first + f] = limits[f] < INFINITY ? pass.constant(f) : INFINITY;
      }
    });
  }
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
