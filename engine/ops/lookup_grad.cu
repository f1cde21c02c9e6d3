// Adds each token's row of `dy` to that token's row of the table's gradient, whose elements are of the type SUM. The
// block of a token's first occurrence sums all of them in fp32 and in order, so there are no atomics, and one rounding.
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_lookup_grad(const T* __restrict__ dy, const int* __restrict__ tokens, SUM* table, int hidden) {
  const int own = blockIdx.x, count = gridDim.x, token = tokens[own];
  bool has_earlier = false, has_later = false;
#pragma unroll 8
  for (int place = threadIdx.x; place < count; place += THREADS) {
    const bool is_same = tokens[place] == token;
    has_earlier |= is_same && place < own, has_later |= is_same && place > own;
  }
  if (__syncthreads_or(has_earlier)) return;
  const int end = __syncthreads_or(has_later) ? count : own + 1;

  // Whole warps take every turn, since each searches the tokens together.
  for (int first_col = 0; first_col < hidden; first_col += THREADS * RUN) {
    const int col = first_col + threadIdx.x * RUN;
    float sums[RUN] = {};
    if (col < hidden) load_run(sums, table + i64(token) * hidden + col);
    for (int first = own; first < end; first += 32) {
      const int place = first + threadIdx.x % 32;
      for (u32 found = __ballot_sync(~0u, place < end && tokens[place] == token); found; found &= found - 1) {
        float terms[RUN] = {};
        if (col < hidden) load_run(terms, dy + i64(first + __ffs(found) - 1) * hidden + col);
#pragma unroll
        for (int j = 0; j < RUN; ++j) sums[j] += terms[j];
      }
    }
    if (col < hidden) store_run(table + i64(token) * hidden + col, sums);
  }
}
