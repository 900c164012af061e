// One bit for each lane of a vector.
#pragma once

#include "cpu/vector.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// Not a plain integer: a store of a byte could be to anything, and pointers would be loaded again.
#if ADVMIMO_VECTOR_BYTES == 64
enum class Mask : uint16_t {};
#else
enum class Mask : uint8_t {};
#endif

ADVMIMO_INLINE Lanes<Vector>::Bits lane_bits() {
  Lanes<Vector>::Bits bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = 1u << lane;
  return bits;
}

ADVMIMO_INLINE Mask where_above(Vector a, Vector b) {
#if defined(__AVX512F__) && ADVMIMO_VECTOR_BYTES == 64
  return static_cast<Mask>(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ));
#elif defined(__FMA__) && ADVMIMO_VECTOR_BYTES == 32
  return static_cast<Mask>(_mm256_movemask_ps(bit_cast<Vector>(a > b)));
#else
  const auto bits = bit_cast<Lanes<Vector>::Bits>(a > b) & lane_bits();
  uint32_t mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= bits[lane];
  return static_cast<Mask>(mask);
#endif
}

ADVMIMO_INLINE Vector choose(Mask mask, Vector yes, Vector no) {
#if defined(__AVX512F__) && ADVMIMO_VECTOR_BYTES == 64
  return _mm512_mask_blend_ps(static_cast<__mmask16>(mask), no, yes);
#else
  return (lane_bits() & static_cast<uint32_t>(mask)) == 0 ? no : yes;
#endif
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
