#include "cpu/graph/launch.h"

#include <algorithm>
#include <atomic>

#include "cpu/threads.h"

namespace advmimo::cpu {
namespace {

// A multiple of every number of vectors that run together, which all have a tape or all have none.
constexpr int kTapedTogether = 6;

int64_t vectors_of(const PackedProgram& packed, int64_t rows) {
  return round_up(rows, packed.kernels->lanes) / packed.kernels->lanes;
}

}  // namespace

int64_t tape_floats(const PackedProgram& packed, int64_t rows, int64_t budget) {
  const int64_t each = packed.program.tape_size * packed.kernels->lanes;
  const int64_t vectors = vectors_of(packed, rows), fit = budget / (each * int64_t{sizeof(float)});
  return each * (vectors <= fit ? vectors : fit - fit % kTapedTogether);
}

bool run_pass(PackedProgram& packed, PassJob job, int64_t tape_floats, int threads,
              const std::function<bool()>& interrupted) {
  const Program& program = packed.program;
  const int lanes = packed.kernels->lanes;
  const int64_t vectors = vectors_of(packed, job.rows);
  job.taped_vectors = tape_floats / (program.tape_size * lanes);
  threads = threads_for(packed.multiply_adds / 2 * vectors * lanes, vectors, threads);
  const int together = static_cast<int>(std::clamp<int64_t>(vectors / threads, 1, program.vectors));
  auto& memories = packed.memories;
  while (memories.size() < static_cast<size_t>(threads)) {
    memories.emplace_back(packed.arrays.make<float>(program.arena_size * program.vectors * lanes),
                          packed.arrays.make<float>(program.tape_size * program.vectors * lanes));
  }
  Watch watch(interrupted);
  std::atomic<int64_t> next{0};
  const auto work = [&](int t) {
    for (int64_t first; !watch.cancelled() && (first = next.fetch_add(together)) < vectors;) {
      const int count = static_cast<int>(std::min<int64_t>(together, vectors - first));
      packed.kernels->pass_rows(program, job, first, count, memories[t].first, memories[t].second);
    }
  };
  run_on_threads(threads, work, [&] { watch.cancelled(); });
  return !watch.cancelled();
}

}  // namespace advmimo::cpu
