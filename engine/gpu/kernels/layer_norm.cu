// Layer norm with fp32 statistics. The variance is taken about the mean, in a second pass over the registers,
// because E[x^2] - E[x]^2 cancels when the mean is large.
#include "row.cuh"

__device__ inline void load_parameter(const T* __restrict__ parameter, const Row& row, int i, float (&terms)[VEC]) {
  if constexpr (RAGGED) {
#pragma unroll
    for (int j = 0; j < VEC; ++j) terms[j] = row.within(i, j, row.cols) ? to_float(parameter[row.column(i) + j]) : 0;
  } else {
    Vector::load(parameter + (row.column(i) < row.cols ? row.column(i) : 0)).unpack(terms);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_layer_norm(const T* __restrict__ x, const T* __restrict__ gain, const T* __restrict__ shift,
                         T* __restrict__ y, i64 rows, int cols, float eps) {
  Row row(rows, cols);
  row.load(x, row.cols, 0.0f);

  const float mean = row.sum([](float v) { return v; }) / cols;
  row.update([&](float v, int i, int j) { return row.within(i, j, row.cols) ? v - mean : 0.0f; });
  const float scale = rsqrtf(row.sum([](float v) { return v * v; }) / cols + eps);

#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    float gains[VEC], shifts[VEC];
    load_parameter(gain, row, i, gains);
    load_parameter(shift, row, i, shifts);
#pragma unroll
    for (int j = 0; j < VEC; ++j) row.values[i][j] = fmaf(row.values[i][j] * scale, gains[j], shifts[j]);
  }
  row.store(y);
}
