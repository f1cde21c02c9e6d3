// Joins the contexts that `latent_attention.cu` found in several parts of a cache, each weighted by its share of the
// softmax's sum. A block has one head of one sequence, and a thread four of its columns.
#include "pdl.cuh"
#include "element.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_latent_join(const float4* contexts, const float* log_sums, uint2* y, int parts) {
  follow_earlier_kernels();
  log_sums += i64(blockIdx.x) * parts;
  contexts += i64(blockIdx.x) * parts * THREADS + threadIdx.x;

  float level = log_sums[0];
  for (int part = threadIdx.x % 32; part < parts; part += 32) level = fmaxf(level, log_sums[part]);
#pragma unroll
  for (int lanes = 16; lanes; lanes /= 2) level = fmaxf(level, __shfl_xor_sync(~0u, level, lanes));

  float sums[4] = {}, total = 0.0f;
#pragma unroll 8
  for (int part = 0; part < parts; ++part) {
    const float weight = fast_exp2(log_sums[part] - level);
    const float4 context = contexts[part * THREADS];
    total += weight;
    sums[0] += weight * context.x, sums[1] += weight * context.y;
    sums[2] += weight * context.z, sums[3] += weight * context.w;
  }
#pragma unroll
  for (float& sum : sums) sum *= fast_reciprocal(total);
  y[i64(blockIdx.x) * THREADS + threadIdx.x] = {pack_word<T>(sums), pack_word<T>(sums + 2)};
}
