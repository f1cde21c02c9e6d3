// A block computes one row's LOSS, its GRADIENT, or both, and `y` may then be `x`. The loss is the cross-entropy with
// LABELS, and otherwise the mean square of the distance from the targets. Alone, the loss leaves the probabilities or
// the differences in `y`, and the gradient starts from those.
//
// A vocabulary's row can start anywhere in a vector, so it is walked as the aligned vectors that cover it.
#include "pdl.cuh"
#include "element.cuh"

template <class Combine>
__device__ inline float over_block(float value, Combine combine) {
  __shared__ float by_warp[32];  // one for each call site, as each has its own lambda
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = by_warp[threadIdx.x % (THREADS / 32)];
#pragma unroll
  for (int distance = THREADS / 64; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_loss(const T* x, const void* wanted, T* y, float* losses, int cols, float scale) {
  constexpr float kLowest = -3.0e38f;
  const i64 start = i64(blockIdx.x) * cols;
  const int shift = start % VEC, vectors = ceil_div(shift + cols, VEC);
  x += start, y += start;
  follow_earlier_kernels();
  const int label = LABELS ? static_cast<const int*>(wanted)[blockIdx.x] : -1;

  float peak = kLowest, total = 0.0f;
  if constexpr (LABELS && LOSS) {
    const float chosen = to_float(x[label]);
#pragma unroll 4
    for (int vector = threadIdx.x; vector < vectors; vector += THREADS) {
      const int col = vector * VEC - shift;
      float values[VEC], own_peak = peak;
      Vector::load(x + col).unpack(values);
      if (col < 0 || col + VEC > cols) {
#pragma unroll
        for (int j = 0; j < VEC; ++j) values[j] = u32(col + j) < u32(cols) ? values[j] : kLowest;
      }
#pragma unroll
      for (int j = 0; j < VEC; ++j) own_peak = fmaxf(own_peak, values[j]);
      total *= fast_exp2((peak - own_peak) * kLog2e), peak = own_peak;
#pragma unroll
      for (int j = 0; j < VEC; ++j) total += fast_exp2((values[j] - peak) * kLog2e);
    }
    const float row_peak = over_block(peak, [](float a, float b) { return fmaxf(a, b); });
    total = over_block(total * fast_exp2((peak - row_peak) * kLog2e), [](float a, float b) { return a + b; });
    peak = row_peak;
    if (threadIdx.x == 0) losses[blockIdx.x] = logf(total) + (peak - chosen);
  }

  // The row's end was read last, and is the likeliest to be still in L2.
  const float share = LABELS && LOSS ? scale / total : scale;
#pragma unroll 2
  for (int vector = vectors - 1 - threadIdx.x; vector >= 0; vector -= THREADS) {
    const int col = vector * VEC - shift;
    float values[VEC], targets[VEC];
    Vector::load(x + col).unpack(values);
    if constexpr (!LABELS && LOSS) Vector::load(static_cast<const T*>(wanted) + start + col).unpack(targets);
#pragma unroll
    for (int j = 0; j < VEC; ++j) {
      if constexpr (LABELS && LOSS) values[j] = fast_exp2((values[j] - peak) * kLog2e);
      if constexpr (!LABELS && LOSS) {
        values[j] -= targets[j];
        if (u32(col + j) < u32(cols)) total = fmaf(values[j], values[j], total);
      }
      values[j] = values[j] * share - (LABELS && GRADIENT && col + j == label ? scale : 0.0f);
    }
    if (col >= 0 && col + VEC <= cols) {
      Vector::pack(values).store(y + col);
    } else {
#pragma unroll
      for (int j = 0; j < VEC; ++j)
        if (u32(col + j) < u32(cols)) round_into(y[col + j], values[j]);
    }
  }

  if constexpr (!LABELS && LOSS) {
    total = over_block(total, [](float a, float b) { return a + b; });
    if (threadIdx.x == 0) losses[blockIdx.x] = total / cols;
  }
}
