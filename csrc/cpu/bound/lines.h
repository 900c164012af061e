// Lines around an activation, a vector of intervals at a time. The twin is graph/relaxation.py.
//
// Any slope is sound, so slopes are only estimated. Intercepts are rigorous: each is moved out by
// the most that float32 can have put it off. A NaN or an infinite end gives no finite intercept.
#pragma once

#include "common/activations.h"
#include "cpu/bound/curve.h"
#include "cpu/vector.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// The least and the most of sigma(z) - slope * z on an interval, and about where they are.
struct Intercepts {
  Vector least, most, where_least, where_most;
};

struct Slopes {
  Vector below, above;
};

ADVMIMO_INLINE Vector clamped(Vector x, Vector low, Vector high) {
  return at_most(at_least(x, low), high);
}

ADVMIMO_INLINE Vector reach(Vector low, Vector high) { return at_least(-low, high); }

// The extremes among the places that are shown to it, for a number or a vector.
template <class T>
struct Extremes {
  T least, most, where_least, where_most;

  ADVMIMO_INLINE Extremes(T z, T gap) : least(gap), most(gap), where_least(z), where_most(z) {}
  ADVMIMO_INLINE void meet(T z, T gap) {
    where_least = gap < least ? z : where_least;
    where_most = gap > most ? z : where_most;
    least = at_most(least, gap);
    most = at_least(most, gap);
  }
};

// Each kind of curve has:
//   at(z)                          sigma and its derivative, as float32 computes them
//   intercepts(low, high, slope)
//   rounding_error(low, high)      how far torch's or a kernel's sigma can be from the true one
//   is_straight(low, high)         a mask: where sigma is surely one line
struct IdentityCurve {
  ADVMIMO_INLINE Activated<Vector> at(Vector z) const { return {z, splat<Vector>(1.0f)}; }
  ADVMIMO_INLINE Intercepts intercepts(Vector low, Vector high, Vector slope) const {
    const Vector rest = 1.0f - slope;
    Extremes<Vector> found(low, rest * low);
    found.meet(high, rest * high);
    // The difference, the product, and the margin's own sum.
    const Vector margin = 4 * kRoundoff * magnitude(rest) * (reach(low, high) + 0 * high);
    return {found.least - (margin + kSmallest), found.most + (margin + kSmallest),
            found.where_least, found.where_most};
  }
  ADVMIMO_INLINE Vector rounding_error(Vector, Vector) const { return Vector{}; }
  ADVMIMO_INLINE auto is_straight(Vector, Vector) const { return Vector{} == Vector{}; }
};

// What the curves that are z above 0 share.
struct Rectifier {
  const Curve& curve;

  ADVMIMO_INLINE Vector rounding_error(Vector low, Vector) const {
    const Vector below = (curve.error - curve.error_per_unit * low) * (1 + 8 * kRoundoff);
    return (low > Vector{} ? Vector{} : below) + kSmallest;
  }
};

struct KinkedCurve : Rectifier {
  ADVMIMO_INLINE Activated<Vector> at(Vector z) const {
    const Vector slope = z > Vector{} ? splat<Vector>(1.0f) : splat<Vector>(curve.parameter);
    return {z * slope, slope};
  }
  ADVMIMO_INLINE Intercepts intercepts(Vector low, Vector high, Vector slope) const {
    const auto gap = [&](Vector z) { return (at(z).slope - slope) * z; };
    const Vector kink = clamped(Vector{}, low, high), first = gap(low), last = gap(high);
    Extremes<Vector> found(low, first);
    found.meet(high, last);
    found.meet(kink, gap(kink));
    // As for the identity; and the parameter itself has been rounded.
    const float lost = 2 * kRoundoff * __builtin_fabsf(curve.parameter) + kSmallest;
    const Vector margin = 4 * kRoundoff * (magnitude(first) + magnitude(last)) +
                          (curve.parameter ? lost : 0) * at_least(-low, Vector{}) + kSmallest;
    return {found.least - margin, found.most + margin, found.where_least, found.where_most};
  }
  ADVMIMO_INLINE auto is_straight(Vector low, Vector high) const {
    return (low >= Vector{}) | (high <= Vector{});
  }
};

// It is convex on each side of 0, so the extremes are at the ends, at 0, and where its slope below
// 0 is the line's. That place is found to within 2^-13, which costs at most 2^-26 of the slope.
struct EluCurve : Rectifier {
  ADVMIMO_INLINE Activated<Vector> at(Vector z) const {
    const Activated<Vector> below =
        exponential_linear(at_most(z, Vector{}), splat<Vector>(curve.parameter));
    return {z > Vector{} ? z : below.value, z > Vector{} ? splat<Vector>(1.0f) : below.slope};
  }
  ADVMIMO_INLINE Intercepts intercepts(Vector low, Vector high, Vector slope) const {
    const auto gap = [&](Vector z) { return at(z).value - slope * z; };
    const Vector ratio =
        clamped(slope / curve.parameter, splat<Vector>(1e-30f), splat<Vector>(1.f));
    const Vector turn = clamped(logarithm(ratio), low, high);
    Extremes<Vector> found(low, gap(low));
    found.meet(high, gap(high));
    found.meet(turn, gap(turn));
    if (curve.parameter != 1) {
      const Vector kink = clamped(Vector{}, low, high);
      found.meet(kink, gap(kink));
    }
    // Sigma's own error; then the product, the difference, the margin's sum and the parameter.
    const Vector size = magnitude(slope) * (reach(low, high) + 1.0f) + magnitude(high);
    const Vector margin =
        rounding_error(low, high) +
        4 * kRoundoff * (size + (low > Vector{} ? Vector{} : splat<Vector>(2 * curve.parameter)));
    return {found.least - margin, found.most + margin, found.where_least, found.where_most};
  }
  ADVMIMO_INLINE auto is_straight(Vector low, Vector) const { return low >= Vector{}; }
};

// Lane by lane, in float64.
struct TableCurve {
  const CurveTable& table;

  Activated<Vector> at(Vector z) const {
    Activated<Vector> result{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t cell = cell_of(z[lane]);
      result.value[lane] = static_cast<float>(value(cell, z[lane]));
      result.slope[lane] = static_cast<float>(slope_in(cell));
    }
    return result;
  }

  Intercepts intercepts(Vector lows, Vector highs, Vector slopes) const {
    Intercepts result{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const double low = lows[lane], high = highs[lane], slope = slopes[lane];
      const int64_t first = cell_of(low), last = cell_of(high);
      Extremes<double> found(low, value(first, low) - slope * low);
      found.meet(high, value(last, high) - slope * high);
      const auto meet = [&](int64_t vertex) {
        const double z = table.points[vertex];
        if (low < z && z < high) found.meet(z, table.values[vertex] - slope * z);
      };
      for (int64_t piece = 0; piece < table.pieces; ++piece) {
        const int64_t start = table.piece_starts[piece], end = table.piece_starts[piece + 1];
        if (end <= first || start > last) continue;
        meet(start);
        meet(first_at_least(table.rising, start, end, table.piece_signs[piece] * slope));
      }
      // The last two terms are for float64's arithmetic, and for the rounding to float32.
      const double margin = at_ends(table.deviation, low, high) +
                            table.slope_defect * (high - low) +
                            0x1p-50 * magnitude(slope) * at_least(-low, high) +
                            2 * kRoundoff * at_least(-found.least, found.most) + kSmallest;
      result.least[lane] = static_cast<float>(found.least - margin * (1 + 2 * kRoundoff));
      result.most[lane] = static_cast<float>(found.most + margin * (1 + 2 * kRoundoff));
      result.where_least[lane] = static_cast<float>(found.where_least);
      result.where_most[lane] = static_cast<float>(found.where_most);
    }
    return result;
  }

  Vector rounding_error(Vector low, Vector high) const {
    Vector error{};
    for (int lane = 0; lane < kLanes; ++lane) {
      error[lane] = static_cast<float>(at_ends(table.rounding, low[lane], high[lane]));
    }
    return error * (1 + 4 * kRoundoff) + kSmallest;
  }

  ADVMIMO_INLINE auto is_straight(Vector, Vector) const { return Vector{} != Vector{}; }

 private:
  static int64_t first_at_least(const double* rising, int64_t start, int64_t end, double wanted) {
    while (start < end) {
      const int64_t middle = (start + end) / 2;
      const bool is_short = rising[middle] < wanted;
      start = is_short ? middle + 1 : start;
      end = is_short ? end : middle;
    }
    return start;
  }
  int64_t cell_of(double z) const { return first_at_least(table.points, 1, table.cells, z) - 1; }
  double slope_in(int64_t cell) const {
    return (table.values[cell + 1] - table.values[cell]) /
           (table.points[cell + 1] - table.points[cell]);
  }
  double value(int64_t cell, double z) const {
    return table.values[cell] + slope_in(cell) * (z - table.points[cell]);
  }
  double at_ends(const double* of_cells, double low, double high) const {
    if (!(table.points[0] <= low && high <= table.points[table.cells])) return NAN;
    return at_least(of_cells[cell_of(low)], of_cells[cell_of(high)]);
  }
};

// Calls body(one of the four above), so that a loop in the body does not branch on the kind.
template <class Body>
ADVMIMO_INLINE void with_curve(const Curve& curve, const Body& body) {
  switch (curve.kind) {
    case CurveKind::kIdentity:
      return body(IdentityCurve{});
    case CurveKind::kKinked:
      return body(KinkedCurve{{curve}});
    case CurveKind::kElu:
      return body(EluCurve{{curve}});
    case CurveKind::kTable:
      return body(TableCurve{curve.table});
  }
}

// A slope too small to matter would only make subnormal numbers, which are slow.
ADVMIMO_INLINE Vector flushed(Vector slope) {
  return magnitude(slope) < splat<Vector>(0x1p-40f) ? Vector{} : slope;
}

struct FirstSlopes : Slopes {
  Vector chord;
};

// The chord on sigma's hollow side, and the midpoint's tangent on the other.
template <class Kind>
ADVMIMO_INLINE FirstSlopes first_slopes(const Kind& curve, Vector low, Vector high) {
  const Vector first = curve.at(low).value, last = curve.at(high).value, width = high - low;
  const Activated<Vector> middle = curve.at((low + high) * 0.5f);
  const auto has_chord =
      (width > 0x1p-20f * reach(low, high) + kSmallest) & ~curve.is_straight(low, high);
  const Vector tangent = flushed(middle.slope);
  const Vector chord = has_chord ? flushed((last - first) / width) : tangent;
  const auto is_convex = middle.value <= (first + last) * 0.5f;
  return {{is_convex ? tangent : chord, is_convex ? chord : tangent}, chord};
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
