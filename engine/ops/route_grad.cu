// One warp computes the gradient of a token's logits from that of its experts' weights.
#include "pdl.cuh"
#include "route.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_route_grad(const T* dy, const T* logits, T* dx, int tokens, int experts, int top_k, float scale) {
  const i64 token = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  follow_earlier_kernels();
  if (token >= tokens) return;

  const Scores scores(logits, token, experts, top_k);
  const auto grad = [&](int i) { return i < top_k ? to_float(dy[token * top_k + i]) : 0.0f; };
  const float mean = sum_over(top_k, [&](int i) { return grad(i) * scores.score(i); }) / scores.total;
  for (int i = threadIdx.x % 32; i < experts; i += 32) {
    const float score = i < max(top_k, scores.rivals) ? scores.score(i) : 0.0f;
    const float slope = SIGMOID ? score * (1.0f - score) : score;
    round_into(dx[token * experts + scores.expert(i)], scale * slope / scores.total * (grad(i) - (scores.rivals ? mean : 0.0f)));
  }
}
