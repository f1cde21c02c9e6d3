// Computes the gradient of a layer norm's (CENTRED) or an RMS norm's input, and adds a RESIDUAL's if asked. LANES threads
// hold a row. A block walks many rows, and keeps the gradients of the gain and the shift (SUMS of them) in registers
// until it writes its row of `partials`.
#include "pdl.cuh"
#include "run.cuh"

constexpr int kRows = THREADS / LANES, kPadded = LANES * PER_LANE * RUN;
constexpr bool kLoadsAhead = THREADS <= 512;  // a larger block has no registers for the next row

// Sums each term over a row's lanes. Successive calls must alternate `turn`, so that one barrier is enough.
template <int COUNT>
__device__ inline void sum_over_row(float (&terms)[COUNT], int turn) {
#pragma unroll
  for (int distance = (LANES < 32 ? LANES : 32) / 2; distance > 0; distance /= 2)
#pragma unroll
    for (int t = 0; t < COUNT; ++t) terms[t] += __shfl_xor_sync(~0u, terms[t], distance);
  if constexpr (LANES > 32) {
    constexpr int kWarps = ceil_div(LANES, 32);
    __shared__ float by_warp[2][COUNT][THREADS / 32];
#pragma unroll
    for (int t = 0; t < COUNT; ++t)
      if (threadIdx.x % 32 == 0) by_warp[turn][t][threadIdx.x / 32] = terms[t];
    __syncthreads();
#pragma unroll
    for (int t = 0; t < COUNT; ++t) {
      terms[t] = by_warp[turn][t][threadIdx.x / LANES * kWarps + threadIdx.x % kWarps];
#pragma unroll
      for (int distance = kWarps / 2; distance > 0; distance /= 2) terms[t] += __shfl_xor_sync(~0u, terms[t], distance);
    }
  }
}

__device__ inline int column(int i) { return (i * LANES + threadIdx.x % LANES) * RUN; }

#if RUN == 1
struct Stored {
  T element;
  __device__ static Stored load(const T* source) { return {*source}; }
  __device__ void unpack(float (&values)[1]) const { values[0] = to_float(element); }
};
#else
using Stored = Vector;
#endif

// These are a thread's runs of one row as they lie in memory, so that no load waits for another's conversion. They are
// zero beyond the matrix.
struct RowOperands {
  Stored values[PER_LANE], grads[PER_LANE], skipped[PER_LANE];

  __device__ void load(const T* x, const T* dy, const T* residual, i64 row, i64 rows, int cols) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      values[i] = grads[i] = skipped[i] = {};
      if (row >= rows || column(i) >= cols) continue;
      const i64 index = row * cols + column(i);
      values[i] = Stored::load(x + index), grads[i] = Stored::load(dy + index);
      if constexpr (RESIDUAL) skipped[i] = Stored::load(residual + index);
    }
  }
};

// Adds up what the block's rows of threads hold for each column, in a fixed order.
__device__ inline void store_partial(const float (&sums)[PER_LANE][RUN], float* partial, int cols) {
  if constexpr (kRows == 1) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (column(i) < cols) store_run(partial + column(i), sums[i]);
  } else {
    __shared__ __align__(16) float by_row[kRows][kPadded];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) store_run(&by_row[threadIdx.x / LANES][column(i)], sums[i]);
    __syncthreads();
    for (int col = threadIdx.x; col < cols; col += THREADS) {
      float total = 0.0f;
#pragma unroll 4
      for (int row = 0; row < kRows; ++row) total += by_row[row][col];
      partial[col] = total;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 256 ? 1 : 2)
    gemmscope_norm_grad(const T* dy, const T* x, const T* gain, const T* residual, T* dx, float* partials, i64 rows,
                        int cols, float eps) {
  follow_earlier_kernels();
  float gain_sums[PER_LANE][RUN] = {}, shift_sums[PER_LANE][RUN] = {};
  int turn = 0;
  const i64 step = i64(gridDim.x) * kRows;
  RowOperands next;
  if constexpr (kLoadsAhead) next.load(x, dy, residual, i64(blockIdx.x) * kRows + threadIdx.x / LANES, rows, cols);
  for (i64 first = i64(blockIdx.x) * kRows; first < rows; first += step, turn ^= 1) {
    const i64 row = first + threadIdx.x / LANES, start = row * cols;
    const int width = row < rows ? cols : 0;
    if constexpr (!kLoadsAhead) next.load(x, dy, residual, row, rows, cols);
    float values[PER_LANE][RUN], grads[PER_LANE][RUN];
    Stored skipped[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      next.values[i].unpack(values[i]), next.grads[i].unpack(grads[i]), skipped[i] = next.skipped[i];
    if constexpr (kLoadsAhead) next.load(x, dy, residual, row + step, rows, cols);

    float mean[1] = {};
    if constexpr (CENTRED) {
#pragma unroll
      for (int e = 0; e < PER_LANE * RUN; ++e) mean[0] += values[e / RUN][e % RUN];
      sum_over_row(mean, turn);
      mean[0] /= cols;
    }

    float sums[3] = {};  // of x's squares, of the scaled gradient, and of its products with x
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (column(i) >= width) continue;
      float gains[RUN];
      load_run(gains, gain + column(i));
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        const float value = values[i][j] -= mean[0], scaled = grads[i][j] * gains[j];
        sums[0] = fmaf(value, value, sums[0]), sums[1] += scaled, sums[2] = fmaf(scaled, value, sums[2]);
      }
    }
    sum_over_row(sums, turn);
    const float inverse = rsqrtf(sums[0] / cols + eps);
    const float offset = CENTRED ? sums[1] / cols : 0.0f, slope = sums[2] / cols * inverse;

#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (column(i) >= width) continue;
      float gains[RUN], carried[RUN];
      load_run(gains, gain + column(i)), skipped[i].unpack(carried);
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        const float unit = values[i][j] * inverse, grad = grads[i][j];
        gain_sums[i][j] = fmaf(grad, unit, gain_sums[i][j]), shift_sums[i][j] += grad;
        values[i][j] = fmaf(inverse, grad * gains[j] - offset - unit * slope, carried[j]);
      }
      store_run(dx + start + column(i), values[i]);
    }
  }

  partials += i64(blockIdx.x) * SUMS * cols;
  if constexpr (SUMS > 0) store_partial(gain_sums, partials, cols);
  if constexpr (SUMS > 1) store_partial(shift_sums, partials + cols, cols);
}
