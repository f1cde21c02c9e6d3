// Copies each token's row of x to its TOP_K places in y, or under COMBINES sums x's rows at those places by weight.
// Under PARTIAL, only so many `rows` from the place `first` on are this rank's.
#include "pdl.cuh"
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_move_rows(const T* x, const int* places, const T* weights, T* y, int hidden, int blocks_per_token,
                        int first, int rows) {
  const i64 token = blockIdx.x / blocks_per_token;
  const int col = (blockIdx.x % blocks_per_token * THREADS + threadIdx.x) * RUN;
  follow_earlier_kernels();
  if (col >= hidden) return;

  i64 offsets[TOP_K];
#pragma unroll
  for (int i = 0; i < TOP_K; ++i) offsets[i] = i64(places[token * TOP_K + i] - first) * hidden + col;
  float own[RUN] = {};
  if constexpr (!COMBINES) load_run(own, x + token * hidden + col);
#pragma unroll
  for (int i = 0; i < TOP_K; ++i) {
    if (PARTIAL && (offsets[i] < 0 || offsets[i] >= i64(rows) * hidden)) continue;
    if constexpr (COMBINES) {
      float values[RUN];
      load_run(values, x + offsets[i]);
      const float weight = to_float(weights[token * TOP_K + i]);
#pragma unroll
      for (int j = 0; j < RUN; ++j) own[j] = fmaf(weight, values[j], own[j]);
    } else {
      store_run(y + offsets[i], own);
    }
  }
  if constexpr (COMBINES) store_run(y + token * hidden + col, own);
}
