// The linear bound, compiled once for each instruction set.
#include "cpu/bound/nodes.h"

namespace advmimo::cpu::ADVMIMO_ISA {

extern const BoundKernels linear_bound;
const BoundKernels linear_bound = {bound_nodes, find_planes, run_trials};

}  // namespace advmimo::cpu::ADVMIMO_ISA
