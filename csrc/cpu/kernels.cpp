// Compiled once for each instruction set, which CMake names in ADVMIMO_ISA and ADVMIMO_KERNELS.
#include "cpu/kernels.h"

#include "cpu/ball.h"
#include "cpu/box.h"
#include "cpu/step.h"
#include "cpu/tile.h"

namespace advmimo::cpu {

namespace ADVMIMO_ISA {
extern const BoundKernels linear_bound;  // in bound/kernels.cpp
void bound_cases(const CaseTile&);       // in bound/case_tile.cpp
}  // namespace ADVMIMO_ISA

using namespace ADVMIMO_ISA;

static void attack_group(const LoopWork& work, int group) {
  if (work.job->norm == Norm::kL2) return Tile<Ball>(work, group).run();
  Tile<Box>(work, group).run();
}

const Kernels ADVMIMO_KERNELS = {
    kLanes,     kTileRows,   kBlock,           kHasCoarseProduct, attack_group,
    pass_rows,  write_boxes, step_rows<float>, step_rows<double>, &linear_bound,
    bound_cases};

}  // namespace advmimo::cpu
