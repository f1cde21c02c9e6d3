// Max pooling, or average pooling under AVERAGE. A thread takes RUN channels of one output pixel.
#include "window.cuh"

static_assert(CHANNELS % RUN == 0 && (RUN == 1 || RUN == VEC));

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_pool(const T* __restrict__ x, T* __restrict__ y, i64 runs) {
  const size_t run = size_t(blockIdx.x) * THREADS + threadIdx.x;
  if (run >= runs) return;
  const Position position(run / (CHANNELS / RUN));
  const T* channels = x + run % (CHANNELS / RUN) * RUN;

  float pooled[VEC];
#pragma unroll
  for (int j = 0; j < RUN; ++j) pooled[j] = AVERAGE ? 0.0f : __int_as_float(0xff800000);  // minus infinity
#pragma unroll 16
  for (u32 tap = 0; tap < u32(KERNEL_Y) * KERNEL_X; ++tap) {
    if (!position.inside(tap / KERNEL_X, tap % KERNEL_X)) continue;
    const T* source = channels + position.offset(tap / KERNEL_X, tap % KERNEL_X);
    float values[VEC];
    if constexpr (RUN == VEC) Vector::load(source).unpack(values);
    else values[0] = to_float(*source);
#pragma unroll
    for (int j = 0; j < RUN; ++j) pooled[j] = AVERAGE ? pooled[j] + values[j] : fmaxf(pooled[j], values[j]);
  }

#pragma unroll
  for (int j = 0; j < RUN; ++j) pooled[j] *= AVERAGE ? 1.0f / KERNEL_Y / KERNEL_X : 1.0f;
  if constexpr (RUN == VEC) Vector::pack(pooled).store(y + run * RUN);
  else round_into(y[run], pooled[0]);
}
