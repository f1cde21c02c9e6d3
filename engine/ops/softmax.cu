// Computes softmax along the rows of [sequences x heads, queries, keys]. The queries are at the last keys' positions.
// Under CAUSAL the later keys' scores are never read. The other macros are the fields of the op `Softmax`.
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_softmax(const T* __restrict__ x, const T* __restrict__ bias, const T* __restrict__ sinks,
                      T* __restrict__ y, float* __restrict__ log_sums, i64 rows, int cols, int queries, int heads,
                      int window, float softcap, int bias_by_sequence, int bias_by_head) {
  const float nothing = __int_as_float(0xff800000);  // minus infinity
  Row row(rows, cols);
  const int query = row.index % queries, head = row.index / queries % heads, position = query + cols - queries;
  const int visible = CAUSAL ? min(position + 1, row.cols) : row.cols;
  row.load<!CAUSAL && !RAGGED>(x, visible, nothing);

  if constexpr (WINDOWED || CAPPED || BIASED) {
    const i64 matrix = (bias_by_sequence ? row.index / queries / heads * bias_by_sequence : 0) + head * bias_by_head;
    row.update([&](float v, int i, int j) {
      const int key = row.column(i) + j;
      if (!row.within<false>(i, j, visible) || (WINDOWED && key <= position - window)) return nothing;
      if constexpr (CAPPED) v = softcap * tanhf(v / softcap);
      if constexpr (BIASED) v += to_float(bias[(matrix * queries + query) * cols + key]);
      return v;
    });
  }

  const float sink = SINKS ? to_float(sinks[head]) : nothing;
  float peak = fmaxf(sink, row.reduce([](float a, float b) { return fmaxf(a, b); }, [](float v) { return v; }));
  if (SAFE && peak == nothing) peak = 0.0f;
  row.update([&](float v, int, int) { return fast_exp2((v - peak) * kLog2e); });
  const float total = row.sum([](float v) { return v; }) + (SINKS ? fast_exp2((sink - peak) * kLog2e) : 0.0f);
  if (LOG_SUMS && row.cols && threadIdx.x % LANES == 0) log_sums[row.index] = peak + logf(total);
  const float scale = SAFE && total == 0.0f ? 0.0f : 1.0f / total;
  row.update([&](float v, int, int) { return v * scale; });
  row.store(y);
}
