// Tunes a tile's slopes and multipliers. Any values are sound, so nothing here is rigorous.
#pragma once

#include "cpu/bound/case_passes.h"

namespace advmimo::cpu::ADVMIMO_ISA {

template <int kUsed>
class CaseTuning : public CasePasses<kUsed> {
 public:
  using CasePasses<kUsed>::CasePasses;

 protected:
  using Base = CasePasses<kUsed>;
  using Base::gap_, Base::least_slope_, Base::most_slope_, Base::below_, Base::above_;
  using Base::tile_, Base::net_, Base::low_, Base::high_, Base::multiplier_;
  using Base::weight_, Base::slope_, Base::intercept_, Base::touch_, Base::value_;

  // Lowers `limit` to the best of some bounds. The cases are left with that one's slopes and
  // multipliers, and `stake_` with its stakes.
  void tune(Feature& limit) {
    const int later = tile_.is_thorough ? kStepsForFeatures : kStepsForNeurons;
    const int steps = tile_.is_root ? kRootSteps : later;
    Feature best;
    for (int v = 0; v < kUsed; ++v) best[v] = splat<Vector>(INFINITY);
    for_each_tuned_place([&](int at) {
      for (int v = 0; v < kUsed; ++v) slope_velocity_[at][v] = beta_velocity_[at][v] = Vector{};
    });
    for (int step = 0; step < steps; ++step) {
      Feature most;
      this->bound_goal(most);
      for (int v = 0; v < kUsed; ++v) {
        keep_where(most[v] <= best[v], v);
        best[v] = at_most(best[v], most[v]);
        limit[v] = at_most(limit[v], most[v]);
      }
      if (step + 1 == steps || tile_.cancelled(tile_.context)) break;
      const float size = kFirstStep * (1 - kDecay * step / steps);
      for_each_neuron([&](const CaseNode& node) { add_up(node), find_mean_weight(node); },
                      [&](const auto& curve, int, int at) {
                        for (int v = 0; v < kUsed; ++v) step_neuron(curve, at, v, size);
                      });
      if (!net_.needs_all) step_shares(tile_.is_root ? 2.0f / (step + 2) : size);
    }
    for_each_tuned_place([&](int at) {
      for (int v = 0; v < kUsed; ++v) {
        this->shift_below_[at][v] = best_below_[at][v];
        this->shift_above_[at][v] = best_above_[at][v];
        multiplier_[at][v] = best_multiplier_[at][v];
      }
    });
  }

  // In order: enter(node), and then body(curve, index of the node, place) for its neurons.
  template <class Enter, class Body>
  ADVMIMO_INLINE void for_each_neuron(const Enter& enter, const Body& body) {
    for (int k = 1; k < net_.node_count - 1; ++k) {
      const CaseNode& node = net_.nodes[k];
      enter(node);
      with_curve(*node.curve, [&](const auto& curve) {
        for (int at = node.first; at < node.first + node.width; ++at) body(curve, k, at);
      });
    }
  }

  // Leaves a node's z in `value_`, from its inputs' outputs there.
  void add_up(const CaseNode& node) {
    for (int at = node.first; at < node.first + node.width; ++at) {
      for (int v = 0; v < kUsed; ++v) value_[at][v] = splat<Vector>(net_.constant[at]);
    }
    for (int m = 0; m < node.matrix_count; ++m) {
      const CaseNode& input = net_.nodes[node.matrices[m].input];
      add_forward<kUsed>(node.matrices[m], input.width, node.width, value_ + input.first,
                         value_ + node.first);
    }
  }

  // The most that a neuron's lines can have added to the last bound.
  ADVMIMO_INLINE Vector stake(int at, int v) const {
    return magnitude(weight_[at][v]) * gap_[at][v];
  }

  const Feature* const is_cut_ = this->field(kIsCut);
  Feature* const stake_ = this->take_scratch();

 private:
  // Where features are cut the intervals do most of the work, and where neurons are, the
  // multipliers.
  static constexpr int kRootSteps = 20, kStepsForFeatures = 4, kStepsForNeurons = 12;
  // A step goes with the worst point's distance from its aim, in widths of the neuron's interval.
  static constexpr float kFirstStep = 0.2f, kDecay = 0.8f, kMomentum = 0.5f, kFarthest = 2;

  template <class Body>
  ADVMIMO_INLINE void for_each_tuned_place(const Body& body) const {
    for (int k = 1; k < net_.node_count; ++k) {
      for (int n = 0; n < net_.nodes[k].width; ++n) body(net_.nodes[k].first + n);
    }
  }

  template <class Mask>
  ADVMIMO_INLINE void keep_where(Mask is_best, int v) {
    for_each_tuned_place([&](int at) {
      best_below_[at][v] = is_best ? this->shift_below_[at][v] : best_below_[at][v];
      best_above_[at][v] = is_best ? this->shift_above_[at][v] : best_above_[at][v];
      best_multiplier_[at][v] = is_best ? multiplier_[at][v] : best_multiplier_[at][v];
      stake_[at][v] = is_best ? stake(at, v) : stake_[at][v];
    });
  }

  void find_mean_weight(const CaseNode& node) {
    for (int v = 0; v < kUsed; ++v) {
      Vector sum{};
      for (int n = 0; n < node.width; ++n) sum += magnitude(weight_[node.first + n][v]);
      mean_weight_[v] = sum / static_cast<float>(node.width);
    }
  }

  // On the way forward along the lines from the worst point, z gives the limit's derivative in the
  // neuron's slope and in its multiplier.
  template <class Kind>
  ADVMIMO_INLINE void step_neuron(const Kind& curve, int at, int v, float size) {
    const Vector z = value_[at][v], weight = weight_[at][v], slope = slope_[at][v];
    const Vector low = low_[at][v], high = high_[at][v], inside = clamped(z, low, high);
    const auto line = [&](Vector x) { return multiply_add(slope, x, intercept_[at][v]); };
    const auto slack = [&](Vector x) { return magnitude(line(x) - curve.at(x).value); };
    const auto step = [&](Vector& velocity, Vector distance) {
      const Vector farthest = splat<Vector>(kFarthest);
      const Vector aim = clamped(distance / (high - low + kSmallest), -farthest, farthest);
      velocity = kMomentum * velocity + (1 - kMomentum) * aim;
      return size * velocity;
    };
    value_[at][v] = line(z);

    // A line that touches at both ends, or at the worst point, is at a kink of the limit.
    const Vector touch = touch_[at][v], gap = gap_[at][v];
    const auto is_above = weight > Vector{};
    const auto is_settled =
        (slack(touch == low ? high : low) < 0.02f * gap) | (slack(inside) < 0.001f * gap);
    const Vector aim = is_settled ? Vector{} : is_above ? touch - inside : inside - touch;
    const Vector change = step(slope_velocity_[at][v], weight == Vector{} ? Vector{} : aim);
    const Vector range = most_slope_[at][v] - least_slope_[at][v] + kSmallest;
    const Vector shift = (slope - (is_above ? above_[at][v] : below_[at][v])) / range + change;
    this->shift_below_[at][v] = weight < Vector{} ? shift : this->shift_below_[at][v];
    this->shift_above_[at][v] = is_above ? shift : this->shift_above_[at][v];

    const Vector beta = multiplier_[at][v];
    const Vector end = beta > Vector{} ? low : beta < Vector{} ? high : inside;
    // The node's mean moves a beta whose own weight is 0; and in an empty case, beta must grow.
    const Vector pull = 2 * (magnitude(weight) + mean_weight_[v]) + magnitude(beta);
    const Vector next = beta + is_cut_[at][v] * pull * step(beta_velocity_[at][v], end - z);
    multiplier_[at][v] = next * beta < Vector{} ? Vector{} : next;
  }

  // Frank and Wolfe's step, to the function that is least at the worst point. Soundness does need
  // the shares to add up to 1: they are whole multiples of 2^-20, so they do so exactly.
  void step_shares(float size) {
    const CaseNode& goal = net_.nodes[net_.node_count - 1];
    add_up(goal);
    for (int v = 0; v < kUsed; ++v) {
      for (int lane = 0; lane < kLanes; ++lane) {
        int least = goal.first;
        float rest = 1;
        for (int at = goal.first; at < goal.first + goal.width; ++at) {
          if (value_[at][v][lane] < value_[least][v][lane]) least = at;
          const auto units = static_cast<int32_t>(multiplier_[at][v][lane] * (1 - size) * 0x1p20f);
          rest -= multiplier_[at][v][lane] = units * 0x1p-20f;
        }
        multiplier_[least][v][lane] += rest;
      }
    }
  }

  Feature *const best_below_ = this->take_scratch(), *const best_above_ = this->take_scratch();
  Feature* const best_multiplier_ = this->take_scratch();
  Feature *const slope_velocity_ = this->take_scratch(), *const beta_velocity_ =
                                                             this->take_scratch();
  Feature mean_weight_;  // in size, of the node that takes a step
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
