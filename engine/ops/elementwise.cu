// Computes a chain of pointwise functions of INPUTS strided operands into a contiguous tensor. A thread has RUN
// neighbours along the last of the AXES. LOADS has a LOAD for each operand, and STATEMENTS computes the later VALUES.
#include "pdl.cuh"
#include "epilogue.cuh"

using u8 = unsigned char;

namespace functions {
__device__ inline float add(float x, float y) { return x + y; }
__device__ inline float subtract(float x, float y) { return x - y; }
__device__ inline float multiply(float x, float y) { return x * y; }
__device__ inline float divide(float x, float y) { return x / y; }
__device__ inline float power(float x, float y) { return powf(x, y); }
__device__ inline float negative(float x) { return -x; }
__device__ inline float absolute(float x) { return fabsf(x); }
__device__ inline float minimum(float x, float y) { return x < y || x != x ? x : y; }  // fminf would hide a NaN
__device__ inline float maximum(float x, float y) { return x > y || x != x ? x : y; }
__device__ inline float sqrt(float x) { return sqrtf(x); }
__device__ inline float rsqrt(float x) { return rsqrtf(x); }
__device__ inline float exp(float x) { return expf(x); }
__device__ inline float log(float x) { return logf(x); }
__device__ inline float log1p(float x) { return log1pf(x); }
__device__ inline float tanh(float x) { return tanhf(x); }
__device__ inline float sin(float x) { return sinf(x); }
__device__ inline float cos(float x) { return cosf(x); }
__device__ inline float erf(float x) { return erff(x); }
__device__ inline float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(-kLog2e * x)); }
__device__ inline float less(float x, float y) { return x < y; }
__device__ inline float less_equal(float x, float y) { return x <= y; }
__device__ inline float equal(float x, float y) { return x == y; }
__device__ inline float not_equal(float x, float y) { return x != y; }
__device__ inline float where(float truth, float x, float y) { return truth != 0.0f ? x : y; }
using ::gelu;
using ::gelu_tanh;
using ::relu;
using ::silu;
}  // namespace functions

__device__ inline float to_float(u8 x) { return x; }
__device__ inline float to_float(int x) { return x; }
__device__ inline float to_float(i64 x) { return x; }

struct Operands { const void* at[INPUTS]; };
struct Axes { i64 sizes[AXES], strides[INPUTS][AXES]; };

template <int BYTES> struct Word { using Type = uint4; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<4> { using Type = u32; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<1> { using Type = u8; };

// A run of adjacent elements moves in the widest words that it fills.
template <class E>
union Run {
  using Piece = typename Word<RUN * sizeof(E)>::Type;
  static constexpr int kPieces = RUN * sizeof(E) / sizeof(Piece);
  Piece pieces[kPieces];
  E elements[RUN];
};

// Along the last axis an operand is broadcast if STEP is 0, adjacent if it is 1, and otherwise `stride` apart.
template <class E, int STEP>
__device__ inline void load(float (&values)[RUN], const E* first, i64 stride) {
  if constexpr (STEP == 1) {
    Run<E> run;
#pragma unroll
    for (int i = 0; i < run.kPieces; ++i) run.pieces[i] = reinterpret_cast<const typename Run<E>::Piece*>(first)[i];
#pragma unroll
    for (int j = 0; j < RUN; ++j) values[j] = to_float(run.elements[j]);
  } else {
#pragma unroll
    for (int j = 0; j < RUN; ++j) values[j] = to_float(first[STEP ? j * stride : 0]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_elementwise(Operands operands, T* y, i64 size, Axes axes) {
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  i64 offsets[INPUTS] = {};
  INDEX rest = index;
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; --axis) {
    const INDEX length = axes.sizes[axis], place = axis ? rest % length : rest;
    if (axis) rest /= length;
#pragma unroll
    for (int input = 0; input < INPUTS; ++input) offsets[input] += place * axes.strides[input][axis];
  }
  follow_earlier_kernels();
  if (index >= size) return;

  float loaded[INPUTS][RUN];
#define LOAD(input, E, STEP) \
  load<E, STEP>(loaded[input], static_cast<const E*>(operands.at[input]) + offsets[input], axes.strides[input][AXES - 1]);
  LOADS

  Run<T> results;
#pragma unroll
  for (int j = 0; j < RUN; ++j) {
    float v[VALUES];
#pragma unroll
    for (int input = 0; input < INPUTS; ++input) v[input] = loaded[input][j];
    STATEMENTS
    round_into(results.elements[j], v[VALUES - 1]);
  }
  *reinterpret_cast<Run<T>::Piece*>(y + index) = results.pieces[0];
}
