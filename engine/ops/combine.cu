// Computes each token's weighted sum of its experts' rows. `first` is [rows, `fuller` experts, hidden], and `rest` is
// the same for the others of the `experts` that have tokens. Under expert parallelism, they hold only the choices from
// `own_first` on in steps of OWN_STEP.
#include "pdl.cuh"
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_combine(const T* weights, const T* first, const T* rest, T* y, int hidden, u32 experts, u32 fuller,
                      int blocks_per_token, u32 own_first) {
  const u32 token = blockIdx.x / blocks_per_token;
  const int col = (blockIdx.x % blocks_per_token * THREADS + threadIdx.x) * RUN;
  follow_earlier_kernels();
  if (col >= hidden) return;

  float sums[RUN] = {};
#pragma unroll 8
  for (int i = 0; i < TOP_K; ++i) {
    const u32 choice = token * TOP_K + i, own = choice / OWN_STEP, expert = own % experts;
    if (OWN_STEP > 1 && choice % OWN_STEP != own_first) continue;
    const i64 row = own / experts;
    const T* source = expert < fuller ? first + (row * fuller + expert) * hidden
                                      : rest + (row * (experts - fuller) + expert - fuller) * hidden;
    float values[RUN];
    load_run(values, source + col);
    const float weight = to_float(weights[choice]);
#pragma unroll
    for (int j = 0; j < RUN; ++j) sums[j] = fmaf(weight, values[j], sums[j]);
  }
  store_run(y + i64(token) * hidden + col, sums);
}
