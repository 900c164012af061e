// advmimo._cuda: the Python face of the CUDA kernels.
#include "common/arguments.h"
#include "cuda/launch.h"

namespace advmimo::cuda {
namespace {

namespace py = pybind11;

Target target_of(const py::tuple& fields) {
  Target t{};
  Fields(fields).read(t.device, t.stream, t.caps.shared_bytes, t.caps.multiprocessors);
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
  module.def("attack_loop", attack_loop);
  module.def("step_float32", sign_step<float>);
  module.def("step_float64", sign_step<double>);
}

}  // namespace advmimo::cuda
