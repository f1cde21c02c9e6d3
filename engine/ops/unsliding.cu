// Computes an image's gradient from that OF im2col's columns, or of a pool's output. Each thread has a run of one
// pixel's channels, and visits the windows that cover the pixel.
#include "run.cuh"
#include "window.cuh"

enum class Of { columns, max, avg };
constexpr int kTaps = KERNEL_Y * KERNEL_X, kGroupChannels = CHANNELS / GROUPS;

// Zeroes each gradient unless the tap has the first of its window's largest values.
__device__ inline void keep_where_largest(float (&grads)[RUN], const T* image, Position window, int own_tap) {
  float own[RUN];
  load_run(own, image + window.offset(own_tap / KERNEL_X, own_tap % KERNEL_X));
#pragma unroll(kTaps <= 9 ? kTaps : 1)
  for (int tap = 0; tap < kTaps; ++tap) {
    if (!window.inside(tap / KERNEL_X, tap % KERNEL_X)) continue;
    float values[RUN];
    load_run(values, image + window.offset(tap / KERNEL_X, tap % KERNEL_X));
#pragma unroll
    for (int j = 0; j < RUN; ++j)
      if (tap < own_tap ? values[j] >= own[j] : values[j] > own[j]) grads[j] = 0.0f;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_unsliding(const T* __restrict__ dy, const T* __restrict__ image, T* __restrict__ dx, i64 runs) {
  const i64 run = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (run >= runs) return;
  const u32 pixel = run / (CHANNELS / RUN), channel = run % (CHANNELS / RUN) * RUN, picture = pixel / WIDTH / HEIGHT;
  const int y = pixel / WIDTH % HEIGHT + PADDING_Y, x = pixel % WIDTH + PADDING_X;
  const int last_y = min(y / STRIDE_Y, OUT_HEIGHT - 1), last_x = min(x / STRIDE_X, OUT_WIDTH - 1);

  float sums[RUN] = {};
  for (int out_y = last_y; out_y >= 0 && y - out_y * STRIDE_Y <= (KERNEL_Y - 1) * DILATION_Y; --out_y) {
    for (int out_x = last_x; out_x >= 0 && x - out_x * STRIDE_X <= (KERNEL_X - 1) * DILATION_X; --out_x) {
      const int down = y - out_y * STRIDE_Y, across = x - out_x * STRIDE_X;
      if (down % DILATION_Y || across % DILATION_X) continue;
      const int tap = down / DILATION_Y * KERNEL_X + across / DILATION_X;
      const i64 position = (i64(picture) * OUT_HEIGHT + out_y) * OUT_WIDTH + out_x;
      float grads[RUN];
      if constexpr (Of::OF == Of::columns) {
        const int column = (channel / kGroupChannels * kTaps + tap) * kGroupChannels + channel % kGroupChannels;
        load_run(grads, dy + position * kTaps * CHANNELS + column);
      } else {
        load_run(grads, dy + position * CHANNELS + channel);
      }
      if constexpr (Of::OF == Of::max) keep_where_largest(grads, image + channel, Position(position), tap);
#pragma unroll
      for (int j = 0; j < RUN; ++j) sums[j] += Of::OF == Of::avg ? grads[j] / kTaps : grads[j];
    }
  }
  store_run(dx + run * RUN, sums);
}
