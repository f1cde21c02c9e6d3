// A run is RUN neighbouring elements as floats: a vector where every row starts on one, and otherwise one element.
#pragma once
#include "element.cuh"

static_assert(RUN == 1 || RUN == VEC);

// E is T, or float where a state is kept wider than T.
template <class E, int COUNT>
__device__ inline void load_run(float (&values)[COUNT], const E* source) {
  if constexpr (COUNT == 1) {
    values[0] = to_float(*source);
  } else if constexpr (same_type<E, T>) {
    Vector::load(source).unpack(values);
  } else {
#pragma unroll
    for (int j = 0; j < COUNT; j += 4) {
      const float4 part = *reinterpret_cast<const float4*>(source + j);
      values[j] = part.x, values[j + 1] = part.y, values[j + 2] = part.z, values[j + 3] = part.w;
    }
  }
}

template <class E, int COUNT>
__device__ inline void store_run(E* target, const float (&values)[COUNT]) {
  if constexpr (COUNT == 1) {
    round_into(*target, values[0]);
  } else if constexpr (same_type<E, T>) {
    Vector::pack(values).store(target);
  } else {
#pragma unroll
    for (int j = 0; j < COUNT; j += 4)
      *reinterpret_cast<float4*>(target + j) = {values[j], values[j + 1], values[j + 2], values[j + 3]};
  }
}

// A 64-bit division is many times slower, and seldom needed.
__device__ inline u32 remainder_of(i64 index, u32 divisor) {
  return index >> 32 ? index % divisor : u32(index) % divisor;
}
