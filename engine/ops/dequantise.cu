// Expands matrices of codes to T, in runs of eight. A weight is (level - zero point) * scale, where BLOCK_ROWS by
// BLOCK_RUNS share a scale and, under ZERO_POINTS, a zero point that lies after it.
//
// A 4-bit code is a place in LEVELS, and the first of a byte's two is in its low half. An 8-bit code is E4M3, or else
// counts up from the first of LEVELS.
#include "pdl.cuh"
#include "element.cuh"

static_assert(VEC == 8);
using Index = INDEX;

__device__ const float kLevels[] = {LEVELS};

// e4m3's bits, moved under a float's sign, are a float 2^120 times too small. No code is NaN.
__device__ inline float from_e4m3(u32 code) {
  return __uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_dequantise(const void* codes, const float* scales, T* y, i64 runs, int rows, int runs_per_row) {
  constexpr int kCount = sizeof(kLevels) / sizeof(float);
  __shared__ float levels[kCount];
  if (threadIdx.x < kCount) levels[threadIdx.x] = kLevels[threadIdx.x];
  __syncthreads();
  follow_earlier_kernels();

  const u32 blocks_down = ceil_div(rows, BLOCK_ROWS), blocks_across = ceil_div(runs_per_row, BLOCK_RUNS);
  u64 packed[RUNS_PER_THREAD];
  float scale[RUNS_PER_THREAD], zero[RUNS_PER_THREAD] = {};
  const Index first = Index(blockIdx.x) * RUNS_PER_THREAD * THREADS + threadIdx.x;
#pragma unroll
  for (int i = 0; i < RUNS_PER_THREAD; ++i) {
    const Index run = min(first + i * THREADS, Index(runs - 1)), row = run / u32(runs_per_row), matrix = row / u32(rows);
    const u32 down = u32(row - matrix * rows) / BLOCK_ROWS, across = u32(run - row * runs_per_row) / BLOCK_RUNS;
    const float* own = scales + ((u64(matrix) * blocks_down + down) * blocks_across + across) * (1 + ZERO_POINTS);
    packed[i] = CODE_BITS == 4 ? static_cast<const u32*>(codes)[run] : static_cast<const u64*>(codes)[run];
    scale[i] = own[0];
    if constexpr (ZERO_POINTS) zero[i] = own[1];
  }

#pragma unroll
  for (int i = 0; i < RUNS_PER_THREAD; ++i) {
    float values[VEC];
#pragma unroll
    for (int j = 0; j < VEC; ++j) {
      const u32 code = packed[i] >> j * CODE_BITS & ((1 << CODE_BITS) - 1);
      const float level = CODE_BITS == 4 ? levels[code] : E4M3 ? from_e4m3(code) : levels[0] + code;
      values[j] = (level - zero[i]) * scale[i];
    }
    if (const Index run = first + i * THREADS; run < runs) Vector::pack(values).store(y + u64(run) * VEC);
  }
}
