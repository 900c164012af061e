// The builds of the kernels that this processor runs, and the one that a call from Python names.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cpu/images/job.h"
#include "cpu/kernels.h"
#include "cpu/training/job.h"

namespace advmimo::cpu {

// The name of an instruction set, and the most threads to use.
using Target = std::pair<std::string, int>;

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  const training::Kernels* training;
  const images::Kernels* images;
};

// Their names, fastest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument for a name that is not among those.
const InstructionSet& instruction_set(const Target& target);

}  // namespace advmimo::cpu
