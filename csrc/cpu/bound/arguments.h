// Python tuples to the bounds' jobs. backends/bound_kernel.py and branching_kernel.py check them.
#pragma once

#include <memory>

#include "common/arguments.h"
#include "cpu/bound/branching_job.h"
#include "cpu/bound/input_search.h"

namespace advmimo::cpu {

inline std::unique_ptr<PackedNetwork> read_network(int inputs, const pybind11::list& nodes,
                                                   const Kernels& kernels) {
  std::vector<GivenNode> given;
  for (pybind11::handle item : nodes) {
    GivenNode& n = given.emplace_back();
    pybind11::tuple curve;
    pybind11::list links;
    Fields(item).read(n.width, n.constant, n.rounding_constant, n.underflow, n.bulk_constant, curve,
                      links);
    n.curve = read_curve(Fields(curve));
    for (pybind11::handle link : links) {
      GivenLink& l = n.links.emplace_back();
      Fields(link).read(l.value, l.weights, l.shares, l.bulk_weights, l.row_starts, l.columns);
    }
  }
  return std::make_unique<PackedNetwork>(inputs, given, kernels);
}

// The next two jobs begin with these.
inline Fields read_problem(const pybind11::tuple& tuple, RowRegions& r, GoalRows& g) {
  Fields fields(tuple);
  fields.read(r.centre, r.radius, r.ball_centre, r.ball_radius, r.rows, g.weights, g.row_stride,
              g.functions, g.needs_all, g.relative_error);
  return fields;
}

inline RowsJob rows_job(const pybind11::tuple& tuple) {
  RowsJob j{};
  read_problem(tuple, j.regions, j.goal)
      .read(j.low, j.high, j.rounding, j.reads_intervals, j.slopes, j.constants, j.limits);
  return j;
}

inline InputSearchJob input_search_job(const pybind11::tuple& tuple) {
  InputSearchJob j{};
  read_problem(tuple, j.regions, j.goal).read(j.thresholds, j.seconds, j.limits, j.points, j.cases);
  return j;
}

inline BranchingJob read_branching_job(const pybind11::list& nodes, const pybind11::tuple& fields) {
  BranchingJob job{};
  for (pybind11::handle item : nodes) {
    BranchingNode& n = job.nodes.emplace_back();
    pybind11::object curve;
    pybind11::list matrices;
    Fields(item).read(n.width, curve, matrices, n.constant, n.low, n.high, n.rounding, n.least,
                      n.most);
    if (!curve.is_none()) n.curve = read_curve(Fields(curve));
    for (pybind11::handle matrix : matrices) {
      BranchingMatrix& m = n.matrices.emplace_back();
      Fields(matrix).read(m.input, m.weights, m.starts, m.columns, m.row_stride);
    }
  }
  Fields(fields).read(job.rows, job.centre, job.scale, job.has_ball, job.needs_all, job.thresholds,
                      job.most_open, job.seconds, job.limits, job.scores, job.points, job.cases);
  return job;
}

}  // namespace advmimo::cpu
