// Zeroes whole vectors. The last may reach past the tensor, but not past its allocation.
#include "element.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) gemmscope_zeros(uint4* y, i64 vectors) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index < vectors) y[index] = {};
}
