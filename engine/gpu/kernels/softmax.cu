// Softmax along the rows of square score matrices. Under CAUSAL the masked scores are never read.
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_softmax(const T* __restrict__ x, T* __restrict__ y, i64 rows, int cols) {
  Row row(rows, cols);
  const int visible = CAUSAL ? min(int(row.index % cols) + 1, row.cols) : row.cols;
  row.load<!CAUSAL && !RAGGED>(x, visible, __int_as_float(0xff800000));  // minus infinity

  const float peak = row.reduce([](float a, float b) { return fmaxf(a, b); }, [](float v) { return v; });
  row.update([&](float v, int, int) { return fast_exp2((v - peak) * kLog2e); });
  const float scale = 1.0f / row.sum([](float v) { return v; });
  row.update([&](float v, int, int) { return v * scale; });
  row.store(y);
}
