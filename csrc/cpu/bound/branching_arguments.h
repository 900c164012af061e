// Python tuples to a BranchingJob.
#pragma once

#include "common/arguments.h"
#include "cpu/bound/branching_job.h"

namespace advmimo::cpu {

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
