// Computes a gated activation on its own, with a bias before it and a residual after it if asked.
// A row of `x` is `cols` gate values and then `cols` up values. The bias covers `experts` rows.
// Unfused it is two kernels: one only ACTIVATES the gate, and one only MULTIPLIES what that has `activated`.
// Under KEEPS_INPUT, `aux` gets `x` with its bias, for a backward pass.
#include "pdl.cuh"
#include "epilogue.cuh"
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_gate(const T* x, const T* activated, const T* __restrict__ bias, const T* residual, T* y, T* aux,
                   i64 size, int cols, int experts) {
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  const u32 col = remainder_of(index, cols);
  follow_earlier_kernels();
  if (index >= size) return;

  float gates[RUN], ups[RUN] = {}, gate_terms[RUN] = {}, up_terms[RUN] = {}, skipped[RUN] = {};
  load_run(gates, ACTIVATES ? x + 2 * index - col : activated + index);
  if constexpr (MULTIPLIES) load_run(ups, x + 2 * index - col + cols);
  if constexpr (BIAS) {
    bias += 2 * remainder_of(index, cols * experts) - col;
    load_run(gate_terms, bias), load_run(up_terms, bias + cols);
  }
  if constexpr (kResidual != Residual::none) load_run(skipped, residual + index);
  if constexpr (KEEPS_INPUT) {
#pragma unroll
    for (int j = 0; j < RUN; ++j) gates[j] += gate_terms[j], ups[j] += up_terms[j], gate_terms[j] = up_terms[j] = 0.0f;
    store_run(aux + 2 * index - col, gates), store_run(aux + 2 * index - col + cols, ups);
  }
#pragma unroll
  for (int j = 0; j < RUN; ++j) {
    if constexpr (ACTIVATES) gates[j] = activate_gate(gates[j] + gate_terms[j]);
    if constexpr (MULTIPLIES) gates[j] = finish(scale_up(gates[j], ups[j] + up_terms[j]), skipped[j]);
  }
  store_run(y + index, gates);
}
