// advmimo._cuda: the Python face of the CUDA kernels.
#include "common/arguments.h"
#include "cuda/estimate.h"
#include "cuda/launch.h"

namespace advmimo::cuda {
namespace {

namespace py = pybind11;

Target target_of(const py::tuple& fields) {
  Target t{};
  py::object tiling, allocate;
  Fields(fields).read(t.device, t.stream, t.limits.shared_bytes, t.limits.multiprocessors, tiling,
                      allocate);
  if (!tiling.is_none()) {
    Tiling& own = t.tiling.emplace();
    Fields(tiling).read(own.rows, own.warps, own.slopes_on_chip, own.iterate_on_chip);
  }
  t.allocate = [allocate](int64_t floats) {
    py::gil_scoped_acquire acquired;
    return reinterpret_cast<float*>(allocate(floats).cast<uintptr_t>());
  };
  return t;
}

int attack_loop(const py::list& layers, const py::list& networks, const py::list& groups,
                const py::tuple& search, const py::tuple& outcome, const py::tuple& where) {
  const LoopArguments arguments(layers, networks, groups, search, outcome);
  const Target target = target_of(where);
  py::gil_scoped_release released;
  return static_cast<int>(run_loop(arguments.job(), target));
}

// The plan for a job of these shapes, which needs no device. The arguments and the result are
// `Workload` and `Plan` of backends/cuda_plan.py.
py::tuple plan_loop(const py::tuple& workload, const py::tuple& device) {
  LoopJob job{};
  Limits limits{};
  py::tuple shapes;
  bool is_l2, tf32;
  Fields(workload).read(shapes, job.search.rows, job.search.momentum, is_l2, tf32);
  Fields(device).read(limits.shared_bytes, limits.multiprocessors);
  std::vector<Layer> layers;
  std::vector<Network> networks;
  std::vector<Group> groups;
  for (py::handle members : shapes) {
    Group& group = groups.emplace_back();
    group.first_network = static_cast<int32_t>(networks.size());
    group.networks = static_cast<int32_t>(py::len(members));
    for (py::handle chain : members) {
      networks.push_back(
          {nullptr, static_cast<int32_t>(layers.size()), static_cast<int32_t>(py::len(chain))});
      for (py::handle shape : chain) {
        Layer& layer = layers.emplace_back();
        Fields(shape).read(layer.outputs, layer.inputs, layer.activation);
      }
    }
    group.outputs = layers.back().outputs;
  }
  job.layers = layers.data();
  job.networks = networks.data();
  job.groups = groups.data();
  job.group_count = static_cast<int32_t>(groups.size());
  job.search.width = layers.at(0).inputs;
  job.norm = is_l2 ? Norm::kL2 : Norm::kLinf;
  py::list launches;
  if (const auto planned = plan(job, limits, std::nullopt)) {
    for (const PlannedLaunch& each : *planned) {
      const Tiling& t = each.tiling;
      const auto tiling = py::make_tuple(t.rows, t.warps, t.slopes_on_chip, t.iterate_on_chip);
      launches.append(py::make_tuple(tiling, each.blocks, each.step_seconds));
    }
  }
  return py::make_tuple(launches, cublas_step_seconds(job, limits, tf32));
}

template <class Number>
void sign_step(const py::tuple& fields, const py::tuple& where) {
  const StepJob<Number> job = step_job<Number>(fields);
  const Target target = target_of(where);
  py::gil_scoped_release released;
  run_step(job, target);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("probe", probe);
  module.attr("activations") = py::tuple(py::cast(kActivationNames));
  module.def("limits", [](int device) {
    const Limits limits = limits_of(device);
    return std::pair(limits.shared_bytes, limits.multiprocessors);
  });
  module.def("plan_loop", plan_loop);
  module.def("attack_loop", attack_loop);
  module.def("step_float32", sign_step<float>);
  module.def("step_float64", sign_step<double>);
}

}  // namespace advmimo::cuda
