#include "cpu/instruction_sets.h"

#include <stdexcept>

namespace advmimo::cpu {
namespace {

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

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

const InstructionSet& instruction_set(const Target& target) {
  for (const InstructionSet& set : supported()) {
    if (set.name == target.first) return set;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + target.first);
}

}  // namespace advmimo::cpu
