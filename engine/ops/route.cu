// One warp computes the weights of a token's experts.
#include "pdl.cuh"
#include "route.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_route(const T* logits, T* weights, int tokens, int experts, int top_k, float scale) {
  const i64 token = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  follow_earlier_kernels();
  if (token >= tokens) return;

  const Scores scores(logits, token, experts, top_k);
  scale /= scores.total;
  for (int i = threadIdx.x % 32; i < top_k; i += 32) round_into(weights[token * top_k + i], scale * scores.score(i));
}
