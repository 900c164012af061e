// Multiply-adds on registers alone, in enough separate chains to hide their latency.
typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));
constexpr int kLanes = VECTOR_BYTES / sizeof(float), kChains = CHAINS;

// Returns the floating-point operations that it did. `data` keeps the compiler from knowing better.
extern "C" double multiply_adds(long rounds, float* data) {
  const Vector factor = data[0] - Vector{}, term = data[1] - Vector{};
  Vector sums[kChains];
#pragma GCC unroll 32
  for (int c = 0; c < kChains; ++c) sums[c] = data[2] * c - Vector{};
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
    for (int c = 0; c < kChains; ++c) sums[c] = sums[c] * factor + term;
  }
  Vector total{};
#pragma GCC unroll 32
  for (int c = 0; c < kChains; ++c) total += sums[c];
  for (int lane = 0; lane < kLanes; ++lane) data[2] += total[lane];
  return 2.0 * kLanes * kChains * rounds;
}
