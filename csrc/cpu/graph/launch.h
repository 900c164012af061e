// The pass kernel: a program's rows, shared out among threads.
#pragma once

#include <functional>

#include "cpu/graph/packed_program.h"

namespace advmimo::cpu {

// The floats of tape for that many rows, or for as many of them as fit `budget` bytes.
int64_t tape_floats(const PackedProgram& packed, int64_t rows, int64_t budget);

// False if it was interrupted.
bool run_pass(PackedProgram& packed, PassJob job, int64_t tape_floats, int threads,
              const std::function<bool()>& interrupted);

}  // namespace advmimo::cpu
