// Sums each of `chunks` runs of a matrix's rows into a row of `partials`. A warp reads 32 runs of columns of one row.
#include "pdl.cuh"
#include "run.cuh"

constexpr int kWarps = THREADS / 32;

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_column_sum(const T* x, float* partials, i64 rows, int cols, int chunks) {
  const int strips = gridDim.x / chunks, chunk = blockIdx.x / strips, first_col = blockIdx.x % strips * 32 * RUN;
  const int warp = threadIdx.x / 32, col = first_col + threadIdx.x % 32 * RUN;
  const i64 end = col < cols ? rows * (chunk + 1) / chunks : 0;
  follow_earlier_kernels();

  float sums[RUN] = {};
#pragma unroll 4
  for (i64 row = rows * chunk / chunks + warp; row < end; row += kWarps) {
    float values[RUN];
    load_run(values, x + row * cols + col);
#pragma unroll
    for (int j = 0; j < RUN; ++j) sums[j] += values[j];
  }

  __shared__ float by_warp[kWarps][32 * RUN];
#pragma unroll
  for (int j = 0; j < RUN; ++j) by_warp[warp][col - first_col + j] = sums[j];
  __syncthreads();
  if (threadIdx.x >= 32 * RUN || first_col + threadIdx.x >= cols) return;
  float total = 0.0f;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) total += by_warp[other][threadIdx.x];
  partials[i64(chunk) * cols + first_col + threadIdx.x] = total;
}
