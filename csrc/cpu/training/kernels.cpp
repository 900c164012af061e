// A training step's kernels, compiled once for each instruction set.
#include "cpu/training/gradients.h"
#include "cpu/training/norms.h"
#include "cpu/training/passes.h"

namespace advmimo::cpu::ADVMIMO_ISA {

const training::Kernels training_kernels = {
    train::kPanel,       train::pack, train::forward, train::backward, train::add_squared_norms,
    train::sum_gradients};

}  // namespace advmimo::cpu::ADVMIMO_ISA
