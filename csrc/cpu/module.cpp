// advmimo._cpu: the Python face of the CPU kernels.
#include <memory>

#include "common/arguments.h"
#include "cpu/bound/arguments.h"
#include "cpu/bound/branching.h"
#include "cpu/crew.h"
#include "cpu/gaussian.h"
#include "cpu/graph/arguments.h"
#include "cpu/graph/launch.h"
#include "cpu/images/bindings.h"
#include "cpu/instruction_sets.h"
#include "cpu/launch.h"
#include "cpu/training/bindings.h"

namespace advmimo::cpu {
namespace {

namespace py = pybind11;

const Kernels& kernels_for(const Target& target) { return *instruction_set(target).kernels; }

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

// `run` gives false if `is_interrupted` stopped it, which has left the signal's exception pending.
template <class Run>
void run_without_gil(const Run& run) {
  bool finished;
  {
    py::gil_scoped_release released;
    finished = run();
  }
  if (!finished) throw py::error_already_set();
}

int loop_status(const LoopJob& job, const Programs& programs, const Kernels& kernels, int threads) {
  Status status{};
  run_without_gil([&] {
    status = run_loop(job, programs, kernels, threads, is_interrupted);
    return status != Status::kInterrupted;
  });
  return static_cast<int>(status);
}

int attack_loop(const py::list& layers, const py::list& networks, const py::list& groups,
                const py::tuple& search, const py::tuple& outcome, const Target& target) {
  const LoopArguments arguments(layers, networks, groups, search, outcome);
  return loop_status(arguments.job(), {}, kernels_for(target), target.second);
}

// A program runs on the instruction set that it was packed for.
int attack_programs(const Programs& programs, const py::list& groups, const py::tuple& search,
                    const py::tuple& outcome, const Target& target) {
  const LoopArguments arguments(py::list(), py::list(), groups, search, outcome);
  return loop_status(arguments.job(), programs, *programs.at(0)->kernels, target.second);
}

std::unique_ptr<PackedProgram> pack_program(const py::list& instructions, const py::tuple& header,
                                            const Target& target) {
  return read_program(instructions, header, kernels_for(target));
}

void pass(PackedProgram& program, const py::tuple& fields, const Target& target) {
  PassJob job{};
  int64_t tape_floats;
  Fields(fields).read(job.x, job.output_gradient, job.result, job.rows, job.tapes, tape_floats);
  run_without_gil(
      [&] { return run_pass(program, job, tape_floats, target.second, is_interrupted); });
}

std::unique_ptr<PackedNetwork> pack_network(int inputs, const py::list& nodes,
                                            const Target& target) {
  return read_network(inputs, nodes, kernels_for(target));
}

// A network runs on the instruction set that it was packed for.
template <auto read_job, auto run_job>
void on_network(const PackedNetwork& network, const py::tuple& fields, const Target& target) {
  const auto job = read_job(fields);
  run_without_gil([&] { return run_job(network, job, target.second, is_interrupted); });
}

void search_cases(const py::list& nodes, const py::tuple& fields, const Target& target) {
  const BranchingJob job = read_branching_job(nodes, fields);
  const Kernels& kernels = kernels_for(target);
  run_without_gil([&] { return run_branching(job, kernels, target.second, is_interrupted); });
}

bool boxes(const py::tuple& fields, const Target& target) {
  Search s{};
  float *low, *high, *step_size;
  Fields(fields).read(s.x, s.rows, s.width, s.eps, s.low, s.high, s.step_size, low, high,
                      step_size);
  const Kernels& kernels = kernels_for(target);
  py::gil_scoped_release released;
  return kernels.write_boxes(s, low, high, step_size);
}

template <class Number>
void sign_step(const py::tuple& fields, const Target& target) {
  const StepJob<Number> job = step_job<Number>(fields);
  const Kernels& kernels = kernels_for(target);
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
  training::define_step(module);
  images::define_layers(module);
  module.def("boxes", boxes);
  module.def("step_float32", sign_step<float>);
  module.def("step_float64", sign_step<double>);
}

}  // namespace advmimo::cpu
