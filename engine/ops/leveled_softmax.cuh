// Keeps an online softmax over scores that lie as wgmma leaves them: a lane has two queries, eight rows apart.
//
// Any `level` near a query's highest scaled score keeps its weights in range. So the levels move, and the context is
// rescaled, only when a score is over kHeadroom above one.
#pragma once
#include "element.cuh"

constexpr float kNothing = -3e38f, kHeadroom = 8.0f;

struct Softmax {
  float levels[2] = {kNothing, kNothing}, totals[2] = {};

  // Turns the scores into weights. If the levels move, it calls `rescale(half, fade)` for each of the two queries.
  template <int EIGHTS, class Rescale>
  __device__ void take(float (&scores)[EIGHTS][4], float scale, Rescale rescale) {
    float peaks[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(scores[0][2 * half], scores[0][2 * half + 1]);
#pragma unroll
      for (int j = 1; j < EIGHTS; ++j) peak = fmaxf(peak, fmaxf(scores[j][2 * half], scores[j][2 * half + 1]));
      peaks[half] = fmaf(peak, scale, -kHeadroom);
    }
    if (__any_sync(~0u, peaks[0] > levels[0] || peaks[1] > levels[1])) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float peak = fmaxf(peaks[half], __shfl_xor_sync(~0u, peaks[half], 1));
        const float level = fmaxf(levels[half], fmaxf(peak, __shfl_xor_sync(~0u, peak, 2)) + kHeadroom);
        const float fade = fast_exp2(levels[half] - level);
        levels[half] = level, totals[half] *= fade;
        rescale(half, fade);
      }
    }
#pragma unroll
    for (int e = 0; e < 4 * EIGHTS; ++e) {
      float& score = scores[e / 4][e % 4];
      totals[e % 4 / 2] += score = fast_exp2(fmaf(score, scale, -levels[e % 4 / 2]));
    }
  }

  // Returns the sum of one query's weights, which four lanes share.
  __device__ float total(int half) const {
    const float pair = totals[half] + __shfl_xor_sync(~0u, totals[half], 1);
    return pair + __shfl_xor_sync(~0u, pair, 2);
  }
};

template <int EIGHTS>
__device__ inline void fade_query(float (&context)[EIGHTS][4], int half, float fade) {
#pragma unroll
  for (int e = 0; e < 2 * EIGHTS; ++e) context[e / 2][2 * half + e % 2] *= fade;
}

// `last` is the last column that the lane's first query sees. Its second query sees `later` more.
template <int EIGHTS>
__device__ inline void mask(float (&scores)[EIGHTS][4], int last, int later) {
  last -= threadIdx.x % 4 * 2;
#pragma unroll
  for (int e = 0; e < 4 * EIGHTS; ++e)
    if (e / 4 * 8 + e % 2 > last + e % 4 / 2 * later) scores[e / 4][e % 4] = __int_as_float(0xff800000);
}
