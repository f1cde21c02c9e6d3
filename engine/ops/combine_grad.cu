// A block has one of a token's choices. It scales the token's gradient for that expert's row, and takes the dot product
// of the two for the weight. The rows lie as in `combine.cu`.
#include "pdl.cuh"
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_combine_grad(const T* dy, const T* weights, const T* first, const T* rest, T* d_weights, T* d_first,
                           T* d_rest, int hidden, u32 experts, u32 fuller) {
  const u32 choice = blockIdx.x, expert = choice % experts;
  const i64 row = choice / experts;
  const i64 start = hidden * (expert < fuller ? row * fuller + expert : row * (experts - fuller) + expert - fuller);
  const T* source = (expert < fuller ? first : rest) + start;
  T* target = (expert < fuller ? d_first : d_rest) + start;
  follow_earlier_kernels();

  const float weight = to_float(weights[choice]);
  float dot = 0.0f;
#pragma unroll 2
  for (int col = threadIdx.x * RUN; col < hidden; col += THREADS * RUN) {
    float grads[RUN], values[RUN];
    load_run(grads, dy + i64(choice / TOP_K) * hidden + col), load_run(values, source + col);
#pragma unroll
    for (int j = 0; j < RUN; ++j) dot = fmaf(grads[j], values[j], dot), grads[j] *= weight;
    store_run(target + col, grads);
  }

  __shared__ float by_warp[THREADS / 32];
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = dot;
  __syncthreads();
  if (threadIdx.x) return;
#pragma unroll
  for (int warp = 1; warp < THREADS / 32; ++warp) dot += by_warp[warp];
  round_into(d_weights[choice], dot);
}
