// Bounds a tile of cases: tightens the intervals that matter, tunes, chooses the next cut, and
// tries the worst point. Compiled once for each instruction set; the twin is certify/cases.py.
#include "cpu/bound/case_tuning.h"

namespace advmimo::cpu::ADVMIMO_ISA {
namespace {

// Tightening a case may take the work of this many pairs of passes from the goal. It pays after a
// feature has been cut, which narrows every neuron; far less after a neuron has.
constexpr float kThoroughPasses = 1000, kQuickPasses = 10;
constexpr float kMostGrowth = 4;
constexpr float kMostCutsToGo = 64;

template <int kUsed>
class CaseBounder : CaseTuning<kUsed> {
 public:
  using CaseTuning<kUsed>::CaseTuning;

  void run() {
    each_neuron([&](const auto& curve, int, int at) { this->relax(curve, at); });
    this->bound_goal(limit_);
    tighten();
    this->tune(limit_);
    choose_cuts();
    try_worst_points();
  }

 private:
  using Base = CaseTuning<kUsed>;
  using Base::bend_, Base::weight_, Base::value_, Base::stake_, Base::stake;
  using Base::tile_, Base::net_, Base::low_, Base::high_;

  template <class Body>
  ADVMIMO_INLINE void each_neuron(const Body& body) {
    this->for_each_neuron([](const CaseNode&) {}, body);
  }

  // A neuron's interval is bounded again if its share of the stakes is worth the passes.
  void tighten() {
    const float passes = tile_.is_thorough ? kThoroughPasses : kQuickPasses;
    Feature total = {};
    each_neuron([&](const auto&, int, int at) {
      for (int v = 0; v < kUsed; ++v) total[v] += stake(at, v);
    });
    for (int i = 0; i < features_; ++i) {
      for (int v = 0; v < kUsed; ++v) stake_[i][v] = 0x1p-60f * (high_[i][v] - low_[i][v]);
    }
    bool cancelled = false;
    each_neuron([&](const auto& curve, int k, int at) {
      Vector worths{};
      for (int v = 0; v < kUsed; ++v) {
        worths += passes * stake(at, v) / (total[v] + kSmallest);
        // A smaller box may leave no point on a cut neuron's side.
        if (tile_.is_thorough) worths += this->is_cut_[at][v];
      }
      float worth = 0;
      for (int lane = 0; lane < kLanes; ++lane) worth += worths[lane] / (kUsed * kLanes);
      if (cancelled || !(worth > net_.nodes[k].cost)) return;
      tighten_neuron(k, at);
      this->relax(curve, at);
      credit_features(at);
      cancelled = tile_.cancelled(tile_.context);
    });
  }

  // Leaves in `influence_` how much each feature moves the neuron.
  void tighten_neuron(int k, int at) {
    Feature high, negated;
    this->bound_neuron(k, at - net_.nodes[k].first, 1, high);
    for (int i = 0; i < features_; ++i) {
      for (int v = 0; v < kUsed; ++v) influence_[i][v] = magnitude(weight_[i][v]);
    }
    this->bound_neuron(k, at - net_.nodes[k].first, -1, negated);
    for (int i = 0; i < features_; ++i) {
      for (int v = 0; v < kUsed; ++v) {
        const Vector weight = 0.5f * (influence_[i][v] + magnitude(weight_[i][v]));
        const Vector moved = weight * (high_[i][v] - low_[i][v]);
        influence_[i][v] = net_.has_ball ? moved * moved : moved;
      }
    }
    for (int v = 0; v < kUsed; ++v) {
      const Vector most = at_most(high_[at][v], high[v]),
                   least = at_least(low_[at][v], -negated[v]);
      const auto is_empty = least > most;
      limit_[v] = is_empty ? splat<Vector>(-INFINITY) : limit_[v];
      high_[at][v] = is_empty ? high_[at][v] : most;
      low_[at][v] = is_empty ? low_[at][v] : least;
    }
  }

  // Halving a feature narrows a neuron by half of the feature's share in it; in a ball, a quarter.
  // Where earlier slack has made the interval grow past its linear part, that shrinks too.
  void credit_features(int at) {
    for (int v = 0; v < kUsed; ++v) {
      Vector total = splat<Vector>(kSmallest);
      for (int i = 0; i < features_; ++i) total += influence_[i][v];
      const Vector linear = net_.has_ball ? square_root(total) : total;
      const Vector growth = clamped((high_[at][v] - low_[at][v]) / linear, splat<Vector>(1.0f),
                                    splat<Vector>(kMostGrowth));
      const Vector worth = (net_.has_ball ? 0.25f : 0.5f) * growth * stake(at, v);
      for (int i = 0; i < features_; ++i) stake_[i][v] += worth * (influence_[i][v] / total);
    }
  }

  // The place with the highest stake: a feature in its middle, a neuron where it bends most.
  void choose_cuts() {
    for (int v = 0; v < kUsed; ++v) {
      Vector best{}, best_feature{}, cut{};
      auto chosen = Vector{} == Vector{};  // -1 in each lane
      for (int k = 0; k < net_.node_count - 1; ++k) {
        for (int at = net_.nodes[k].first, n = 0; n < net_.nodes[k].width; ++at, ++n) {
          const Vector low = low_[at][v], high = high_[at][v], middle = (low + high) * 0.5f;
          const Vector bend = k ? bend_[at][v] : middle;
          const Vector point = (low < bend) & (bend < high) ? bend : middle;
          // Where the neurons' stakes are too small to close the gap, only a smaller box can.
          const auto can_do = (kMostCutsToGo * stake_[at][v] >= limit_[v] - tile_.threshold) |
                              (best_feature == Vector{});
          const auto is_better = (stake_[at][v] > best) & can_do & (low < point) & (point < high);
          best = is_better ? stake_[at][v] : best;
          cut = is_better ? point : cut;
          chosen = is_better ? at : chosen;
        }
        if (k == 0) best_feature = best;
      }
      chosen = limit_[v] < splat<Vector>(INFINITY) ? chosen : -1;
      for (int lane = 0; lane < kLanes; ++lane) {
        const bool features_matter = 2 * best_feature[lane] > best[lane];
        outcome(v, lane) = {limit_[v][lane], {chosen[lane], cut[lane]}, 0, features_matter};
      }
    }
  }

  void try_worst_points() {
    for (int v = 0; v < kUsed; ++v) {
      Vector squares{};
      for (int i = 0; net_.has_ball && i < features_; ++i) squares += value_[i][v] * value_[i][v];
      const Vector length = at_least(square_root(squares), splat<Vector>(1.0f));
      for (int i = 0; i < features_; ++i) features(tile_.points)[i][v] = value_[i][v] /= length;
    }
    this->for_each_neuron([&](const CaseNode& node) { this->add_up(node); },
                          [&](const auto& curve, int, int at) {
                            for (int v = 0; v < kUsed; ++v) {
                              value_[at][v] = curve.at(value_[at][v]).value;
                            }
                          });
    const CaseNode& goal = net_.nodes[net_.node_count - 1];
    this->add_up(goal);
    for (int v = 0; v < kUsed; ++v) {
      Vector score = value_[goal.first][v];
      for (int at = goal.first + 1; at < goal.first + goal.width; ++at) {
        score = net_.needs_all ? at_least(score, value_[at][v]) : at_most(score, value_[at][v]);
      }
      for (int lane = 0; lane < kLanes; ++lane) outcome(v, lane).score = score[lane];
    }
  }

  CaseOutcome& outcome(int v, int lane) const { return tile_.outcomes[v * kLanes + lane]; }

  const int features_ = net_.nodes[0].width;
  Feature* const influence_ = this->take_scratch();
  Feature limit_;
};

}  // namespace

// The lanes up to a whole vector must hold cases too.
void bound_cases(const CaseTile& tile) {
  static_assert(kVectors == 3);
  if (tile.count <= kLanes) return CaseBounder<1>(tile).run();
  if (tile.count <= 2 * kLanes) return CaseBounder<2>(tile).run();
  CaseBounder<3>(tile).run();
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
