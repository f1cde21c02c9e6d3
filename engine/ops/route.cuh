// One warp has the scores of a token's experts, which are a softmax or SIGMOID of its logits. Routing is balanced, so
// its experts are those that follow the previous token's. Counting from there, the chosen ones come first.
#pragma once
#include "element.cuh"

template <class Combine, class Term>
__device__ inline float over(int count, float total, Combine combine, Term term) {
  for (int i = threadIdx.x % 32; i < count; i += 32) total = combine(total, term(i));
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) total = combine(total, __shfl_xor_sync(~0u, total, distance));
  return total;
}

template <class Term>
__device__ inline float sum_over(int count, Term term) {
  return over(count, 0.0f, [](float a, float b) { return a + b; }, term);
}

struct Scores {
  const T* logits;
  u32 first, experts;
  int rivals;  // a weight is its score's share of the sum of so many
  float peak = 0.0f, total = 1.0f;

  __device__ Scores(const T* all_logits, i64 token, int count, int top_k)
      : logits(all_logits + token * count), first(token * top_k % count), experts(count),
        rivals(NORMALISE ? top_k : SIGMOID ? 0 : count) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    if constexpr (!SIGMOID) peak = over(rivals, logit(0), larger, [&](int i) { return logit(i); });
    if (rivals) total = sum_over(rivals, [&](int i) { return score(i); });
  }

  __device__ int expert(int i) const { return (first + i) % experts; }
  __device__ float logit(int i) const { return to_float(logits[expert(i)]); }
  __device__ float score(int i) const { return SIGMOID ? 1.0f / (1.0f + expf(-logit(i))) : expf(logit(i) - peak); }
};
