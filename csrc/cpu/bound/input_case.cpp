#include "cpu/bound/input_case.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace advmimo::cpu {
namespace {

// Of the sizes of a sum's terms. Float64 loses far less in the at most 2^12 steps of any sum here.
constexpr double kLost = 0x1p-40;
// A feature is not cut finer than this share of its first range, where float32 has no points left.
constexpr double kFinest = 0x1p-24;
constexpr float kCloseEnough = 0.05f;  // see Refinement
constexpr int kMixingRounds = 3;
// An allowance is at least 2^-24 of its function's terms, so this covers float64's sums of them.
constexpr double kMixingError = 0x1p-8;

double middle(const InputCase& box, int k) { return (box.low[k] + box.high[k]) / 2; }
double half(const InputCase& box, int k) { return (box.high[k] - box.low[k]) / 2; }
double size(const InputCase& box, int k) { return std::max(-box.low[k], box.high[k]); }

void blend(std::vector<double>& own, const std::vector<double>& other, double share) {
  for (size_t at = 0; at < own.size(); ++at) own[at] = (1 - share) * own[at] + share * other[at];
}

}  // namespace

void Tally::add(const Tally& other) {
  limit = std::max(limit, other.limit);
  if (other.score > score) score = other.score, point = other.point;
  is_broken |= other.is_broken;
  cases += other.cases, stuck += other.stuck;
}

CaseWorker::CaseWorker(const PackedNetwork& packed, const RowRegions& regions, const GoalRows& goal,
                       int most_symbols, Watch& watch)
    : packed_(packed),
      regions_(regions),
      goal_(goal),
      memory_(packed, most_symbols, watch),
      planes_(goal.functions + (!goal.needs_all && goal.functions > 1)),
      weights_(planes_.size() * packed.last().width),
      slopes_(planes_.size() * packed.network.inputs),
      constants_(planes_.size()),
      limits_(planes_.size()),
      blame_(planes_.size() * most_symbols) {}

bool CaseWorker::examine(const SearchedRow& row, InputCase& open, InputCase& other,
                         const float* known, Tally& tally) {
  row_ = &row, case_ = &open, moving_ = static_cast<int>(row.moving.size());
  root_ = regions_.of_row(row.index, packed_.network.inputs, row.moving);
  ++tally.cases;
  const auto settle = [&](bool is_stuck) {
    tally.limit = std::max(tally.limit, open.limit), tally.stuck += is_stuck;
    return false;
  };
  if (root_.ball_centre && !shrink_to_ball()) return false;
  if (!find_planes(known)) return settle(true);

  const Plane* deciding = nullptr;
  double limit = -INFINITY;
  if (goal_.needs_all) {
    for (int f = 0; f < goal_.functions; ++f) {
      const double own = std::min(limits_[f], peak(planes_[f]));
      if (!deciding || own > limit) limit = own, deciding = &planes_[f];
    }
  } else {
    mix();
    limit = std::min(peak(mixed_), *std::min_element(limits_.begin(), limits_.end()));
    deciding = &mixed_, open.mixture = mixed_.mixture;
    // Or its sum would drift from 1, case after case.
    const double sum = std::accumulate(open.mixture.begin(), open.mixture.end(), 0.0);
    for (double& share : open.mixture) share /= sum;
  }
  open.limit = std::min(open.limit, limit);
  if (open.limit <= row.threshold) return settle(false);
  if (!clip_case(tally) || (root_.ball_centre && !shrink_to_ball())) return false;
  try_points(*deciding, tally);

  const int k = feature_to_cut(*deciding);
  if (k < 0) return settle(true);
  other = open;
  const double cut = middle(open, k);
  (deciding->slopes[k] > 0 ? open : other).low[k] = cut;
  (deciding->slopes[k] > 0 ? other : open).high[k] = cut;
  return true;
}

void CaseWorker::copy_intervals(float* intervals) const {
  const int64_t neurons = packed_.network.neurons;
  std::copy_n(memory_.state.high, neurons, std::copy_n(memory_.state.low, neurons, intervals));
}

// In units of the ball's radius.
double CaseWorker::from_ball_centre(int k, double x) const {
  const int at = row_->moving[k];
  return root_.ball_radius[at] > 0 ? (x - root_.ball_centre[at]) / root_.ball_radius[at] : 0;
}

// Each feature gets the room that the others leave at their nearest. False if nothing is left.
bool CaseWorker::shrink_to_ball() {
  InputCase& box = *case_;
  const auto nearest = [&](int k) {
    const double gap =
        std::max({from_ball_centre(k, box.low[k]), -from_ball_centre(k, box.high[k]), 0.0});
    return gap * gap;
  };
  double room = 1 + kLost;
  for (int k = 0; k < moving_; ++k) room -= nearest(k);
  if (room < 0) return false;
  for (int k = 0; k < moving_; ++k) {
    const double centre = root_.ball_centre[row_->moving[k]],
                 radius = root_.ball_radius[row_->moving[k]];
    if (radius == 0) continue;
    const double reach = radius * std::sqrt(room + nearest(k)) + kLost * std::abs(centre);
    box.low[k] = std::clamp(centre - reach, box.low[k], box.high[k]);
    box.high[k] = std::clamp(centre + reach, box.low[k], box.high[k]);
  }
  return true;
}

// False if some function has no bound.
bool CaseWorker::find_planes(const float* known) {
  const BoundNetwork& network = packed_.network;
  const InputCase& box = *case_;
  centre_.assign(root_.centre, root_.centre + network.inputs);
  radius_.assign(root_.radius, root_.radius + network.inputs);
  for (int k = 0; k < moving_; ++k) {
    centre_[row_->moving[k]] = middle(box, k);
    radius_[row_->moving[k]] = half(box, k) + 0x1p-50 * size(box, k);
  }
  InputRegion region = root_;
  region.centre = centre_.data(), region.radius = radius_.data();
  const Refinement refinement{true, false, kCloseEnough, known,
                              known ? known + network.neurons : nullptr};
  if (!packed_.kernels.bounds->bound_nodes(network, region, refinement, memory_.state))
    return false;

  // The mixture gets a backward pass of its own, in which its functions' slack may cancel.
  const int functions = goal_.functions, count = static_cast<int>(planes_.size());
  const int64_t outputs = packed_.last().width;
  double* const mixed = std::copy_n(goal_.weights + row_->index * goal_.row_stride,
                                    functions * outputs, weights_.data());
  for (int at = 0; count > functions && at < outputs; ++at) {
    mixed[at] = 0;
    for (int f = 0; f < functions; ++f) mixed[at] += box.mixture[f] * weights_[f * outputs + at];
  }
  std::fill(limits_.begin(), limits_.end(), INFINITY);
  const PlaneJob job{weights_.data(),   count,          slopes_.data(),
                     constants_.data(), limits_.data(), blame_.data()};
  packed_.kernels.bounds->find_planes(network, region, job, memory_.state);

  double mixed_allowance = 0;
  for (int f = 0; f < count; ++f) {
    Plane& plane = planes_[f];
    double allowance = mixed_allowance;
    if (f < functions) {
      allowance = goal_.allowance(&weights_[f * outputs], memory_.output(), outputs);
      if (count > functions) mixed_allowance += box.mixture[f] * allowance * (1 + kMixingError);
    }
    if (count > functions) {
      plane.mixture = box.mixture;
      for (int other = 0; f < functions && other < functions; ++other)
        plane.mixture[other] = other == f;
    }
    if (!((limits_[f] += allowance) < INFINITY)) return false;
    const double* const slopes = &slopes_[int64_t{f} * network.inputs];
    plane.constant = constants_[f] + allowance;
    plane.terms = std::abs(plane.constant) + std::abs(row_->threshold);
    for (int at = 0, k = 0; at < network.inputs; ++at) {
      if (k < moving_ && row_->moving[k] == at) {
        ++k;
      } else {
        plane.constant += slopes[at] * centre_[at] + std::abs(slopes[at]) * radius_[at];
      }
      plane.terms += std::abs(slopes[at]) * (std::abs(centre_[at]) + radius_[at]);
    }
    plane.constant += network.inputs * 0x1p-52 * plane.terms;
    plane.slopes.resize(moving_);
    for (int k = 0; k < moving_; ++k) plane.slopes[k] = slopes[row_->moving[k]];
    plane.blame.assign(blame_.begin() + f * moving_, blame_.begin() + (f + 1) * moving_);
    if (root_.ball_centre) lean_on_ball(plane);
  }
  return true;
}

// The plane's most over the case's box.
double CaseWorker::peak(const Plane& plane) const {
  double most = plane.constant + kLost * plane.terms;
  for (int k = 0; k < moving_; ++k) {
    most += plane.slopes[k] * (plane.slopes[k] > 0 ? case_->high[k] : case_->low[k]);
  }
  return most;
}

// In the ball, |n| - n . v is not negative for any n, so any multiple of it may be added to a
// plane. With n towards the case, that takes away the corner of its box that sticks out of the
// ball.
void CaseWorker::lean_on_ball(Plane& plane) const {
  double squares = 0, offset = 0, terms = 0;
  double normal[kMostSymbols];
  for (int k = 0; k < moving_; ++k) {
    const int at = row_->moving[k];
    const double towards = from_ball_centre(k, middle(*case_, k));
    normal[k] = towards == 0 ? 0 : towards / root_.ball_radius[at];
    squares += towards * towards, offset += normal[k] * root_.ball_centre[at];
    terms += std::abs(normal[k]) * (std::abs(root_.ball_centre[at]) + size(*case_, k));
  }
  offset += std::sqrt(squares), terms += std::sqrt(squares);
  // The peak is convex in the multiple, with a kink wherever a slope passes 0.
  double best = 0, least = peak(plane) - plane.constant - kLost * plane.terms;
  for (int kink = 0; kink < moving_; ++kink) {
    const double multiple = normal[kink] == 0 ? 0 : plane.slopes[kink] / normal[kink];
    double most = multiple * (offset + kLost * terms);
    for (int k = 0; k < moving_; ++k) {
      const double slope = plane.slopes[k] - multiple * normal[k];
      most += slope * (slope > 0 ? case_->high[k] : case_->low[k]);
    }
    if (multiple > 0 && most < least) best = multiple, least = most;
  }
  for (int k = 0; k < moving_; ++k) plane.slopes[k] -= best * normal[k];
  plane.constant += best * offset, plane.terms += best * terms;
}

// The least of the functions is below each convex combination of their planes. From the lowest
// plane, this goes as far towards each other one as lowers the peak: to a kink, where a slope is 0.
void CaseWorker::mix() {
  mixed_ = *std::min_element(planes_.begin(), planes_.end(),
                             [&](const Plane& a, const Plane& b) { return peak(a) < peak(b); });
  bool has_moved = planes_.size() > 1;
  for (int round = 0; round < kMixingRounds && std::exchange(has_moved, false); ++round) {
    for (const Plane& other : planes_) {
      double best = 0, least = peak(mixed_) - 2 * kLost * mixed_.terms;
      for (int kink = 0; kink < moving_; ++kink) {
        if (mixed_.slopes[kink] * other.slopes[kink] >= 0) continue;
        const double share = mixed_.slopes[kink] / (mixed_.slopes[kink] - other.slopes[kink]);
        double most = (1 - share) * mixed_.constant + share * other.constant;
        for (int k = 0; k < moving_; ++k) {
          const double slope = (1 - share) * mixed_.slopes[k] + share * other.slopes[k];
          most += slope * (slope > 0 ? case_->high[k] : case_->low[k]);
        }
        if (most < least) best = share, least = most;
      }
      if (best == 0) continue;
      has_moved = true;
      blend(mixed_.slopes, other.slopes, best);
      blend(mixed_.mixture, other.mixture, best);
      blend(mixed_.blame, other.blame, best);
      mixed_.terms = std::max(mixed_.terms, other.terms);
      mixed_.constant =
          (1 - best) * mixed_.constant + best * other.constant + 0x1p-50 * mixed_.terms;
    }
  }
}

// Cuts from `box` the slabs in which the plane stays below the threshold. False if that is all.
bool CaseWorker::clip(const Plane& plane, InputCase& box, Tally& tally) const {
  const double level = row_->threshold - kLost * plane.terms;
  double excess = plane.constant + kLost * plane.terms - level;
  for (int k = 0; k < moving_; ++k) {
    excess += plane.slopes[k] * (plane.slopes[k] > 0 ? box.high[k] : box.low[k]);
  }
  tally.limit = std::max(tally.limit, level);
  if (excess <= 0) return false;
  for (int k = 0; k < moving_; ++k) {
    const double slope = plane.slopes[k];
    if (slope > 0) box.low[k] = std::max(box.low[k], box.high[k] - excess / slope);
    if (slope < 0) box.high[k] = std::min(box.high[k], box.low[k] - excess / slope);
  }
  return true;
}

// A point can pass the threshold only where all planes do, or for `needs_all` where any does.
bool CaseWorker::clip_case(Tally& tally) {
  if (!goal_.needs_all) {
    const auto leaves_some = [&](const Plane& plane) { return clip(plane, *case_, tally); };
    // Twice, since what a later plane cuts off lets an earlier one cut more.
    return leaves_some(mixed_) && std::all_of(planes_.begin(), planes_.end(), leaves_some) &&
           std::all_of(planes_.begin(), planes_.end(), leaves_some);
  }
  hull_.low.assign(moving_, INFINITY), hull_.high.assign(moving_, -INFINITY);
  bool is_left = false;
  for (const Plane& plane : planes_) {
    if (!clip(plane, part_ = *case_, tally)) continue;
    is_left = true;
    for (int k = 0; k < moving_; ++k) {
      hull_.low[k] = std::min(hull_.low[k], part_.low[k]);
      hull_.high[k] = std::max(hull_.high[k], part_.high[k]);
    }
  }
  case_->low = hull_.low, case_->high = hull_.high;
  return is_left;
}

// Towards the box's point nearest the ball's centre, so that it stays in the box.
void CaseWorker::pull_into_ball(std::vector<double>& point) const {
  double start[kMostSymbols], a = 0, b = 0, c = -1;
  for (int k = 0; k < moving_; ++k) {
    start[k] = std::clamp(root_.ball_centre[row_->moving[k]], case_->low[k], case_->high[k]);
    const double from = from_ball_centre(k, start[k]), step = from_ball_centre(k, point[k]) - from;
    a += step * step, b += from * step, c += from * from;
  }
  if (a + 2 * b + c <= 0) return;
  const double share = c < 0 ? (std::sqrt(b * b - a * c) - b) / a : 0;
  for (int k = 0; k < moving_; ++k) point[k] = start[k] + share * (point[k] - start[k]);
}

// The plane's worst corner, the middle, and points at random.
void CaseWorker::try_points(const Plane& plane, Tally& tally) {
  const int64_t stride = packed_.network.input_stride, outputs = packed_.last().width;
  float* const trials = memory_.input().trials;
  point_.resize(moving_);
  for (int t = 0; t < kTrials; ++t) {
    for (int k = 0; k < moving_; ++k) {
      const double drawn = random_() * (2.0 / random_.max()) - 1;
      const double side = t == 0 ? std::copysign(1.0, plane.slopes[k]) : t == 1 ? 0 : drawn;
      point_[k] = middle(*case_, k) + side * half(*case_, k);
    }
    if (root_.ball_centre) pull_into_ball(point_);
    std::copy(centre_.begin(), centre_.end(), trials + t * stride);
    for (int k = 0; k < moving_; ++k) trials[t * stride + row_->moving[k]] = point_[k];
  }
  packed_.kernels.bounds->run_trials(packed_.network, memory_.state);
  const float* const rounding = memory_.state.rounding + packed_.last().offset;
  for (int t = 0; t < kTrials; ++t) {
    const float* const values = memory_.output().trials + t * packed_.last().stride;
    double score = 0, doubt = 0;
    for (int f = 0; f < goal_.functions; ++f) {
      double own = 0, own_doubt = 0;
      for (int at = 0; at < outputs; ++at) {
        const double weight = weights_[f * outputs + at];
        own += weight * values[at], own_doubt += std::abs(weight) * rounding[at];
      }
      if (f == 0 || goal_.needs_all == (own > score)) score = own, doubt = own_doubt;
    }
    // Only a point that passes by more than the last node's rounding ends the search.
    tally.is_broken |= score - doubt > row_->threshold;
    if (!(score > tally.score)) continue;
    tally.score = score;
    tally.point.resize(moving_);
    for (int k = 0; k < moving_; ++k) tally.point[k] = trials[t * stride + row_->moving[k]];
  }
}

// The one that causes most of the plane's slack, or else the widest; or -1 if all are too narrow.
int CaseWorker::feature_to_cut(const Plane& plane) const {
  int chosen = -1;
  std::pair<double, double> most;
  for (int k = 0; k < moving_; ++k) {
    const int at = row_->moving[k];
    const double share = half(*case_, k) / root_.radius[at];
    if (share < kFinest || half(*case_, k) < 0x1p-30 * size(*case_, k)) continue;
    const std::pair own{plane.blame[k] * half(*case_, k) / radius_[at], share};
    if (chosen < 0 || own > most) chosen = k, most = own;
  }
  return chosen;
}

}  // namespace advmimo::cpu
