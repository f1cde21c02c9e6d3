// Takes a step of ADAMW, or else of plain SGD, on TENSORS weights in one launch. Each has its own run of blocks. With a
// MASTER copy in fp32 the weight is only written. CLEARS zeroes a gradient that micro-batches are summed into.
#include "run.cuh"

struct Operands {
  GRADIENT* gradient;
  T* weight;
  float* master;
  STATE *mean, *variance;
};
struct AllOperands { Operands of[TENSORS]; };
struct Sizes { i64 elements[TENSORS], end_block[TENSORS]; };

// A tensor's last run may reach past its end, but not past its allocation.
template <class E>
__device__ inline void store_within(E* target, const float (&values)[RUN], i64 count) {
  if (count >= RUN) return store_run(target, values);
#pragma unroll
  for (int j = 0; j < RUN; ++j)
    if (j < count) round_into(target[j], values[j]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_update(const __grid_constant__ AllOperands all, const __grid_constant__ Sizes sizes, float learning_rate,
                     float unscale, float mean_correction, float variance_correction) {
  int tensor = 0;
  for (int last = TENSORS - 1; tensor < last;) {
    const int middle = (tensor + last) / 2;
    if (blockIdx.x < sizes.end_block[middle]) last = middle;
    else tensor = middle + 1;
  }
  const Operands at = all.of[tensor];
  const i64 block = blockIdx.x - (tensor ? sizes.end_block[tensor - 1] : 0);

#pragma unroll
  for (int i = 0; i < RUNS_PER_THREAD; ++i) {
    const i64 index = ((block * RUNS_PER_THREAD + i) * THREADS + threadIdx.x) * RUN, left = sizes.elements[tensor] - index;
    if (left <= 0) return;
    float gradients[RUN], weights[RUN], means[RUN], variances[RUN];
    load_run(gradients, at.gradient + index);
    if constexpr (MASTER) load_run(weights, at.master + index);
    else load_run(weights, at.weight + index);
    if constexpr (ADAMW) load_run(means, at.mean + index), load_run(variances, at.variance + index);
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      float change = gradients[j] * unscale;
      if constexpr (ADAMW) {
        means[j] = fmaf(float(BETA1), means[j], float(1 - BETA1) * change);
        variances[j] = fmaf(float(BETA2), variances[j], float(1 - BETA2) * change * change);
        const float spread = sqrtf(variances[j] * variance_correction) + float(EPS);
        change = fmaf(means[j] * mean_correction, fast_reciprocal(spread), float(WEIGHT_DECAY) * weights[j]);
      }
      weights[j] = fmaf(-learning_rate, change, weights[j]);
    }
    store_within(at.weight + index, weights, left);
    if constexpr (MASTER) store_within(at.master + index, weights, left);
    if constexpr (ADAMW) store_within(at.mean + index, means, left), store_within(at.variance + index, variances, left);
    if constexpr (CLEARS) store_within(at.gradient + index, {}, left);
  }
}
