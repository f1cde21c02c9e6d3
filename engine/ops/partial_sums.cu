// Sums `count` rows of fp32 partial sums in a fixed order. A row has the columns of `first`, and then those of `second`
// if there is one.
#include "pdl.cuh"
#include "element.cuh"

constexpr int kWarps = THREADS / 32;

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_partial_sums(const float* partials, T* first, T* second, int count, int cols) {
  const int width = second ? 2 * cols : cols, lane = threadIdx.x % 32, col = blockIdx.x * 32 + lane;
  follow_earlier_kernels();

  float total = 0.0f;
#pragma unroll 8
  for (int row = threadIdx.x / 32; row < count && col < width; row += kWarps) total += partials[i64(row) * width + col];

  __shared__ float by_warp[kWarps][32];
  by_warp[threadIdx.x / 32][lane] = total;
  __syncthreads();
  if (threadIdx.x >= 32 || col >= width) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) total += by_warp[warp][lane];
  round_into(col < cols ? first[col] : second[col - cols], total);
}
