// An activation as the bounds see it. backends/curves.py describes each one.
#pragma once

#include <cstdint>

namespace advmimo::cpu {

constexpr float kRoundoff = 0x1p-24f;  // float32's u
constexpr float kSmallest = 0x1p-126f;
constexpr float kLargest = 0x1p100f;

enum class CurveKind : int32_t {
  kIdentity,
  kKinked,  // z above 0, and parameter * z below
  kElu,     // with a parameter above 0
  kTable,
};

// A polyline near the activation, with `cells` segments. Outside it there is no bound.
struct CurveTable {
  const double *points, *values;  // [cells + 1], the points rising
  // [cells] each. They never fall away from 0, so an interval's most is in a cell at its ends.
  const double* deviation;  // of the polyline from the activation
  const double* rounding;   // of float32's activation from the true one
  // The polyline is convex (+1) or concave (-1) on each piece, to within `slope_defect`.
  const int64_t* piece_starts;  // [pieces + 1], in cells
  const double* piece_signs;    // [pieces]
  const double* rising;         // [cells]: the slope times the piece's sign, rising in each piece
  int64_t cells, pieces;
  double slope_defect;
};

struct Curve {
  CurveKind kind;
  float parameter;
  // But for a table, float32's activation is off by at most error + error_per_unit * |z| where
  // z <= 0, and by kSmallest above.
  float error, error_per_unit;
  CurveTable table;
};

// From a reader of a Python tuple, such as Fields.
template <class Reader>
Curve read_curve(Reader fields) {
  Curve c{};
  CurveTable& t = c.table;
  fields.read(c.kind, c.parameter, c.error, c.error_per_unit);
  if (c.kind == CurveKind::kTable) {
    fields.read(t.points, t.values, t.deviation, t.rounding, t.piece_starts, t.piece_signs,
                t.rising, t.cells, t.pieces, t.slope_defect);
  }
  return c;
}

}  // namespace advmimo::cpu
