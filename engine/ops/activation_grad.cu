// Computes the gradient of an activation's input. `dx` may be `dy`, unless the activation is gated: a row of `saved` and
// of `dx` is then `cols` gate values and `cols` up values. Under MASKED, `saved` has a bit for each element.
#include "pdl.cuh"
#include "run.cuh"
#include "slopes.cuh"

static_assert(!MASKED || RUN == 8, "a thread reads one byte of the mask");

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_activation_grad(const T* dy, const T* saved, T* dx, i64 size, int cols) {
  const i64 index = (i64(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  follow_earlier_kernels();
  if (index >= size) return;

  float grads[RUN], values[RUN];
  load_run(grads, dy + index);
  if constexpr (kGated) {
    const i64 start = 2 * index - remainder_of(index, cols);
    float ups[RUN];
    load_run(values, saved + start), load_run(ups, saved + start + cols);
#pragma unroll
    for (int j = 0; j < RUN; ++j) gate_grads(grads[j], values[j], ups[j]);
    store_run(dx + start, values), store_run(dx + start + cols, ups);
  } else {
    const u32 bits = MASKED ? reinterpret_cast<const unsigned char*>(saved)[index / 8] : 0;
    if constexpr (!MASKED) load_run(values, saved + index);
#pragma unroll
    for (int j = 0; j < RUN; ++j) grads[j] *= MASKED ? float(bits >> j & 1) : slope(values[j]);
    store_run(dx + index, grads);
  }
}
