// The L2 ball around an input, in double: its room within the bounds, and rounding its points.
#pragma once

#include "common/math.h"

namespace advmimo {

// What brings an offset of this norm, in units of eps, into the ball. It changes nothing the
// second time. The norm keeps below 1 by a slack, so that it holds in any order of adding up.
ADVMIMO_INLINE double factor_into_ball(double norm) {
  constexpr double kSlack = 1e-10;
  return norm > 1 - kSlack ? (1 - 2 * kSlack) / norm : 1;
}

// The largest offset, up to eps, whose sum with the centre is within the bound.
ADVMIMO_INLINE double room_above(double centre, double eps, double bound) {
  const double room = at_most(at_least(bound - centre, 0.0), eps);
  return centre + room > bound ? room * (1 - 0x1p-52) : room;
}

// `nearest` is the float nearest to centre + offset. The result rounds to that float or the next
// toward the centre, so that the norm holds for the rounded point.
template <class Doubles>
ADVMIMO_INLINE Doubles toward_centre(Doubles nearest, Doubles centre, Doubles offset) {
  // From 0.6 to 1.2 times the spacing of floats there, which rounds to the next one.
  const Doubles spacing = at_least(magnitude(nearest) * (0.6 * 0x1p-23), splat<Doubles>(0x1p-149));
  const Doubles back = offset > Doubles{} ? nearest - spacing : nearest + spacing;
  return magnitude(nearest - centre) > magnitude(offset) ? back : nearest;
}

// centre + offset, rounded toward the centre.
ADVMIMO_INLINE double double_within(double centre, double offset) {
  const double nearest = centre + offset;
  const uint64_t too_far = magnitude(nearest - centre) > magnitude(offset);
  const uint64_t bits = bit_cast<uint64_t>(nearest);
  return bit_cast<double>((nearest > 0) == (offset > 0) ? bits - too_far : bits + too_far);
}

}  // namespace advmimo
