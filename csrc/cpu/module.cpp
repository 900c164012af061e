// advmimo._cpu: the Python face of the CPU kernels.
#include <stdexcept>
#include <string>
#include <vector>

#include "common/arguments.h"
#include "cpu/launch.h"

namespace advmimo::cpu {
namespace {

namespace py = pybind11;

// The instruction set, and the most threads to use.
using Target = std::pair<std::string, int>;

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this processor runs, fastest first.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef ADVMIMO_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef ADVMIMO_PORTABLE_AVX512
  const bool avx512 = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
#endif
  if (avx512) sets.push_back({"avx512", &avx512_kernels});
  if (avx2) sets.push_back({"avx2", &avx2_kernels});
#endif
  sets.push_back({"baseline", &baseline_kernels});
  return sets;
}

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const Kernels& kernels_named(const std::string& name) {
  for (const InstructionSet& set : supported()) {
    if (set.name == name) return *set.kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

int attack_loop(const py::list& layers, const py::list& networks, const py::list& groups,
                const py::tuple& search, const py::tuple& outcome, const Target& target) {
  const LoopArguments arguments(layers, networks, groups, search, outcome);
  const Kernels& kernels = kernels_named(target.first);
  Status status;
  {
    py::gil_scoped_release released;
    status = run_loop(arguments.job(), kernels, target.second, [] {
      py::gil_scoped_acquire acquired;
      return PyErr_CheckSignals() != 0;
    });
  }
  if (status == Status::kInterrupted) throw py::error_already_set();
  return static_cast<int>(status);
}

template <class Number>
void sign_step(const py::tuple& fields, const Target& target) {
  const StepJob<Number> job = step_job<Number>(fields);
  const Kernels& kernels = kernels_named(target.first);
  py::gil_scoped_release released;
  run_step(job, kernels, target.second);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("instruction_sets", instruction_sets);
  module.attr("activations") = py::tuple(py::cast(kActivationNames));
  module.def("attack_loop", attack_loop);
  module.def("step_float32", sign_step<float>);
  module.def("step_float64", sign_step<double>);
}

}  // namespace advmimo::cpu
