// The most of a linear function over each case's features: a box, or a box within the unit ball.
#pragma once

#include "cpu/bound/lines.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// One vector of the cases in a tile.
struct CaseRegion {
  const Feature *low, *high;
  int width, v;
  bool has_ball;

  // At least the most of weights * x. Unless null, `point` gets about where that is.
  ADVMIMO_INLINE Vector most(const Feature* weights, Feature* point) const {
    Vector sum{}, size{};
    for (int i = 0; i < width; ++i) {
      const Vector end = weights[i][v] > Vector{} ? high[i][v] : low[i][v];
      sum = multiply_add(weights[i][v], end, sum);
      size += magnitude(weights[i][v] * end);
      if (point) point[i][v] = end;
    }
    const Vector in_box = multiply_add(size, splat<Vector>(share_lost()), sum);
    return has_ball ? most_in_ball(weights, point, in_box) : in_box;
  }

 private:
  static constexpr int kNewtonSteps = 3;

  // Of the sizes of a sum's terms. It is twice their roundings, so it covers its own too.
  ADVMIMO_INLINE float share_lost() const { return 2 * (width + 8) * kRoundoff; }

  // For any mu > 0, the most is at most mu + the sum over features of max (w x - mu x^2), and each
  // of those is at x = w / (2 mu), kept in its interval. Newton's steps seek the mu that puts that
  // point on the sphere. An x that is off by a share 2u loses 4u^2 of its term.
  Vector most_in_ball(const Feature* weights, Feature* point, Vector best) const {
    Vector squares{};
    for (int i = 0; i < width; ++i) squares = multiply_add(weights[i][v], weights[i][v], squares);
    Vector mu = 0.5f * square_root(squares), best_mu{};
    for (int step = 0; step < kNewtonSteps; ++step) {
      mu = clamped(mu, splat<Vector>(0x1p-60f), splat<Vector>(0x1p60f));
      const Vector stretch = 0.5f / mu;
      Vector sum{}, size{}, held{}, loose{};
      for (int i = 0; i < width; ++i) {
        const Vector wanted = weights[i][v] * stretch, x = clamped(wanted, low[i][v], high[i][v]);
        sum = multiply_add(weights[i][v], x, sum);
        size += magnitude(weights[i][v] * x);
        held += x == wanted ? Vector{} : x * x;
        loose += x == wanted ? x * x : Vector{};
      }
      const Vector norm = held + loose;
      const Vector limit = sum + mu * (1.0f - norm) + share_lost() * (size + mu * (1.0f + norm));
      const auto is_better = (limit < best) & (magnitude(limit) < splat<Vector>(kLargest));
      best = is_better ? limit : best;
      best_mu = is_better ? mu : best_mu;
      const Vector change = square_root(loose / at_least(1.0f - held, splat<Vector>(kSmallest)));
      mu *= held >= splat<Vector>(1.0f)
                ? splat<Vector>(8.0f)
                : clamped(change, splat<Vector>(0.125f), splat<Vector>(8.f));
    }
    for (int i = 0; point && i < width; ++i) {
      const Vector x = clamped(weights[i][v] * 0.5f / best_mu, low[i][v], high[i][v]);
      point[i][v] = best_mu > Vector{} ? x : point[i][v];
    }
    return best;
  }
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
