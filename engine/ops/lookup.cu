// A block copies one token's row of the table, and adds its position's vector under POSITIONS. The tokens are in the
// order [position, sequence].
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_lookup(const T* __restrict__ table, const int* __restrict__ tokens, const T* __restrict__ positions,
                     T* __restrict__ y, int sequences, int hidden) {
  const T* row = table + i64(tokens[blockIdx.x]) * hidden;
  for (int col = threadIdx.x * RUN; col < hidden; col += THREADS * RUN) {
    float values[RUN], terms[RUN] = {};
    load_run(values, row + col);
    if constexpr (POSITIONS) load_run(terms, positions + i64(blockIdx.x / sequences) * hidden + col);
#pragma unroll
    for (int j = 0; j < RUN; ++j) values[j] += terms[j];
    store_run(y + i64(blockIdx.x) * hidden + col, values);
  }
}
