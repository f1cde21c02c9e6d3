// Adds a gradient to a sum whose elements are of the type SUM.
#include "pdl.cuh"
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) gemmscope_accumulate(const T* gradient, SUM* sum, i64 size) {
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  follow_earlier_kernels();
  if (index >= size) return;

  float terms[RUN], totals[RUN];
  load_run(terms, gradient + index), load_run(totals, sum + index);
#pragma unroll
  for (int j = 0; j < RUN; ++j) totals[j] += terms[j];
  store_run(sum + index, totals);
}
