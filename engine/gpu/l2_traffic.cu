// The speed of this kernel is the roofline's L2 ceiling. It goes over buffers that fit L2 many times, bypassing L1.
extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_l2_traffic(const uint4* source, uint4* target, int passes) {
  const int index = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
  for (int pass = 0; pass < passes; ++pass) {
    uint4 mixed = {};
#pragma unroll
    for (int read = 0; read < READS; ++read) {
      const uint4 loaded = __ldcg(source + read * stride + index);
      mixed = {mixed.x ^ loaded.x, mixed.y ^ loaded.y, mixed.z ^ loaded.z, mixed.w ^ loaded.w};
    }
    __stcg(target + index, mixed);
  }
}
