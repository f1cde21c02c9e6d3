// Computes the gradient of attention's scores from that of their weights, along rows of [sequences x heads, queries,
// keys]. `dx` may be `dy`. Under SINKS each row also gives a term of its head's sink's gradient.
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_softmax_grad(const T* dy, const T* weights, const float* log_sums, const T* scores, const T* sinks, T* dx,
                           T* sink_terms, i64 rows, int cols, int queries, int heads, float softcap) {
  Row grad(rows, cols), weight(rows, cols);
  grad.load(dy), weight.load(weights);
  grad.update([&](float v, int i, int j) { return v * weight.values[i][j]; });
  const float mean = grad.sum([](float v) { return v; });
  grad.update([&](float v, int i, int j) { return fmaf(-mean, weight.values[i][j], v); });
  if constexpr (CAPPED) {
    weight.load(scores);
    grad.update([&](float v, int i, int j) {
      const float capped = tanhf(weight.values[i][j] / softcap);
      return v * fmaf(-capped, capped, 1.0f);
    });
  }
  grad.store(dx);

  if (SINKS && grad.cols && threadIdx.x % LANES == 0) {
    const i64 matrix = grad.index / queries, token = matrix / heads * queries + grad.index % queries;
    const float share = expf(to_float(sinks[matrix % heads]) - log_sums[grad.index]);
    round_into(sink_terms[token * heads + matrix % heads], -share * mean);
  }
}
