// SwiGLU as a kernel of its own, with a bias before it and a residual after it if asked.
// A row of `x` is `cols` gate values and then `cols` up values. RUN is VEC if that divides `cols`, else 1.
#include "epilogue.cuh"

__device__ inline void load_run(float (&values)[RUN], const T* source) {
#if RUN == 1
  values[0] = to_float(*source);
#else
  Vector::load(source).unpack(values);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_gate(const T* __restrict__ x, const T* __restrict__ bias, const T* __restrict__ residual,
                   T* __restrict__ y, i64 size, int cols) {
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  if (index >= size) return;
  const u32 col = index >> 32 ? u32(index % cols) : u32(index) % u32(cols);

  float gates[RUN], ups[RUN], gate_terms[RUN] = {}, up_terms[RUN] = {}, skipped[RUN] = {};
  load_run(gates, x + 2 * index - col);
  load_run(ups, x + 2 * index - col + cols);
  if constexpr (BIAS) load_run(gate_terms, bias + col), load_run(up_terms, bias + cols + col);
  if constexpr (kResidual != Residual::none) load_run(skipped, residual + index);
#pragma unroll
  for (int j = 0; j < RUN; ++j) gates[j] = finish(gated(gates[j] + gate_terms[j], ups[j] + up_terms[j]), skipped[j]);
#if RUN == 1
  round_into(y[index], gates[0]);
#else
  Vector::pack(gates).store(y + index);
#endif
}
