// advmimo._cpu: the Python face of the CPU kernels.
#include <stdexcept>
#include <string>
#include <vector>

#include "common/arguments.h"
#include "cpu/bound/arguments.h"
#include "cpu/bound/branching.h"
#include "cpu/bound/branching_arguments.h"
#include "cpu/crew.h"
#include "cpu/gaussian.h"
#include "cpu/graph/arguments.h"
#include "cpu/graph/launch.h"
#include "cpu/images/bindings.h"
#include "cpu/launch.h"
#include "cpu/training/bindings.h"

namespace advmimo::cpu {
namespace {

namespace py = pybind11;

// The instruction set, and the most threads to use.
using Target = std::pair<std::string, int>;

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  const training::Kernels* training;
  const images::Kernels* images;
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
  if (avx512) {
    sets.push_back({"avx512", &avx512_kernels, &avx512::training_kernels, &images::avx512_kernels});
  }
  if (avx2) {
    sets.push_back({"avx2", &avx2_kernels, &avx2::training_kernels, &images::avx2_kernels});
  }
#endif
  sets.push_back(
      {"baseline", &baseline_kernels, &baseline::training_kernels, &images::baseline_kernels});
  return sets;
}

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet& set_named(const std::string& name) {
  for (const InstructionSet& set : supported()) {
    if (set.name == name) return set;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

const Kernels& kernels_named(const std::string& name) { return *set_named(name).kernels; }

const training::Kernels& training_kernels(const Target& target) {
  return *set_named(target.first).training;
}

const images::Kernels& image_kernels(const Target& target) {
  return *set_named(target.first).images;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

// The caller holds the lock of the bit generator.
void gaussian(const py::capsule& bit_generator, const py::tuple& fields) {
  float* values;
  int64_t count;
  Fields(fields).read(values, count);
  fill_gaussian(*bit_generator.get_pointer<BitGenerator>(), values, count);
}

bool is_interrupted() {
  py::gil_scoped_acquire acquired;
  return PyErr_CheckSignals() != 0;
}

int run_without_gil(const LoopJob& job, const Programs& programs, const Kernels& kernels,
                    int threads) {
  Status status;
  {
    py::gil_scoped_release released;
    status = run_loop(job, programs, kernels, threads, is_interrupted);
  }
  if (status == Status::kInterrupted) throw py::error_already_set();
  return static_cast<int>(status);
}

int attack_loop(const py::list& layers, const py::list& networks, const py::list& groups,
                const py::tuple& search, const py::tuple& outcome, const Target& target) {
  const LoopArguments arguments(layers, networks, groups, search, outcome);
  return run_without_gil(arguments.job(), {}, kernels_named(target.first), target.second);
}

// A program runs on the instruction set that it was packed for.
int attack_programs(const Programs& programs, const py::list& groups, const py::tuple& search,
                    const py::tuple& outcome, const Target& target) {
  const LoopArguments arguments(py::list(), py::list(), groups, search, outcome);
  return run_without_gil(arguments.job(), programs, *programs.at(0)->kernels, target.second);
}

std::unique_ptr<PackedProgram> pack_program(const py::list& instructions, const py::tuple& header,
                                            const Target& target) {
  return read_program(instructions, header, kernels_named(target.first));
}

void pass(PackedProgram& program, const py::tuple& fields, const Target& target) {
  PassJob job{};
  int64_t tape_floats;
  Fields(fields).read(job.x, job.output_gradient, job.result, job.rows, job.tapes, tape_floats);
  bool finished;
  {
    py::gil_scoped_release released;
    finished = run_pass(program, job, tape_floats, target.second, is_interrupted);
  }
  if (!finished) throw py::error_already_set();
}

std::unique_ptr<PackedNetwork> pack_network(int inputs, const py::list& nodes,
                                            const Target& target) {
  return read_network(inputs, nodes, kernels_named(target.first));
}

// A network runs on the instruction set that it was packed for.
template <auto read_job, auto run_job>
void on_network(const PackedNetwork& network, const py::tuple& fields, const Target& target) {
  const auto job = read_job(fields);
  bool finished;
  {
    py::gil_scoped_release released;
    finished = run_job(network, job, target.second, is_interrupted);
  }
  if (!finished) throw py::error_already_set();
}

void search_cases(const py::list& nodes, const py::tuple& fields, const Target& target) {
  const BranchingJob job = read_branching_job(nodes, fields);
  const Kernels& kernels = kernels_named(target.first);
  bool finished;
  {
    py::gil_scoped_release released;
    finished = run_branching(job, kernels, target.second, is_interrupted);
  }
  if (!finished) throw py::error_already_set();
}

bool boxes(const py::tuple& fields, const Target& target) {
  Search s{};
  float *low, *high, *step_size;
  Fields(fields).read(s.x, s.rows, s.width, s.eps, s.low, s.high, s.step_size, low, high,
                      step_size);
  const Kernels& kernels = kernels_named(target.first);
  py::gil_scoped_release released;
  return kernels.write_boxes(s, low, high, step_size);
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
  module.def("fill_gaussian", gaussian);
  module.attr("activations") = py::tuple(py::cast(kActivationNames));
  py::class_<PackedProgram>(module, "PackedProgram", py::module_local())
      .def_readonly("finite", &PackedProgram::finite)
      .def("tape_floats", tape_floats);
  py::class_<Crew>(module, "Crew", py::module_local())
      .def(py::init<>())
      .def(py::init([](uintptr_t team) { return new Crew(reinterpret_cast<Crew::Team>(team)); }))
      .def("__enter__", &Crew::enter)
      .def("__exit__", [](Crew& crew, const py::args&) { crew.leave(); });
  module.def("pack_program", pack_program);
  module.def("attack_loop", attack_loop);
  module.def("attack_programs", attack_programs);
  module.def("run_pass", pass);
  py::class_<PackedNetwork>(module, "PackedNetwork", py::module_local());
  module.def("pack_network", pack_network);
  module.def("bound_rows", on_network<rows_job, bound_rows>);
  module.def("search_inputs", on_network<input_search_job, search_inputs>);
  module.def("search_cases", search_cases);
  training::define_step(module, training_kernels);
  images::define_layers(module, image_kernels);
  module.def("boxes", boxes);
  module.def("step_float32", sign_step<float>);
  module.def("step_float64", sign_step<double>);
}

}  // namespace advmimo::cpu
