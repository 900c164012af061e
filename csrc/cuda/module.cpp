// advmimo._cuda: the Python face of the CUDA kernels.
#include "common/arguments.h"
#include "cuda/launch.h"

namespace advmimo::cuda {
namespace {

namespace py = pybind11;

Target target_of(const py::tuple& fields) {
  Target t{};
  py::object tiling, allocate;
  Fields(fields).read(t.device, t.stream, t.caps.shared_bytes, t.caps.multiprocessors, tiling,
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
  module.def("attack_loop", attack_loop);
  module.def("step_float32", sign_step<float>);
  module.def("step_float64", sign_step<double>);
}

}  // namespace advmimo::cuda
