// This kernel stands in for a graph's small memset. The pattern holds the memset's value in each of its elements.
extern "C" __global__ void gemmscope_fill(unsigned char* target, unsigned pattern, int bytes) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < bytes) target[index] = pattern >> index % 4 * 8;
}
