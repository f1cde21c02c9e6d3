// This adds a warp's part of the product to a Y in fp32, straight from its registers.
//
// L2 does the adding, so the warp waits for no load and needs no shared memory. Each element is added to once, so the
// result is the same on every run. The lanes' elements make whole 32-byte sectors, whether or not the tile is SWAPPED.
#pragma once
#include "wgmma/target.cuh"

class Fp32Output {
  static constexpr int kLineElements = 128 / sizeof(float), kStepsAhead = 1024 / TILE_K;
  const Target& target;

  __device__ bool is_inside(int a, int b) const {
    return (SWAPPED ? b : a) < target.matrix.rows && (SWAPPED ? a : b) < target.matrix.cols;
  }
  __device__ float* at(int batch, int a, int b) const {
    const Strided& matrix = target.matrix;
    return reinterpret_cast<float*>(target.y) + batch * matrix.batch_stride + i64(SWAPPED ? b : a) * matrix.ld +
           (SWAPPED ? a : b);
  }

  __device__ static void add(float* sum, float term) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(term) : "memory");
  }
  __device__ static void add(float* sums, float first, float second) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sums), "f"(first), "f"(second) : "memory");
  }

 public:
  static constexpr int kBytes = 0, kBarriers = 1;

  __device__ explicit Fp32Output(const Target& target) : target(target) {}

  // Any earlier, a long k's operands would push the sums out of L2 again.
  __device__ static int fetch_step(int steps) { return max(0, steps - kStepsAhead); }

  // `corner` is the warp's own, here and below.
  __device__ void fetch(Corner corner) const {
    constexpr int kLines = SWAPPED ? TILE_B : 16 * ceil_div(TILE_B, kLineElements);
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < kBlocks * kLines; i += 32) {
      const int line = i % kLines, a = corner.a + i / kLines * 64 + (SWAPPED ? 0 : line % 16);
      const int b = corner.b + (SWAPPED ? line : line / 16 * kLineElements);
      if (is_inside(a, b)) asm volatile("prefetch.global.L2 [%0];" ::"l"(at(corner.batch, a, b)));
    }
    __syncwarp();
  }

  __device__ void store(const Sums& sums, const TileBias&, Corner corner) const {
    const float alpha = SCALED ? target.alpha : 1.0f;
    const int first_b = corner.b + threadIdx.x % 4 * 2;
    const i64 along_b = SWAPPED ? target.matrix.ld : 1;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int a = corner.a + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4;
      float* sum = at(corner.batch, a, first_b);
#pragma unroll
      for (int j = 0; j < TILE_B / 8; ++j, sum += 8 * along_b) {
        const float first = alpha * sums[i / 2][j][i % 2 * 2], second = alpha * sums[i / 2][j][i % 2 * 2 + 1];
        if constexpr (ALIGNED_Y && !SWAPPED) {
          if (is_inside(a, first_b + 8 * j)) add(sum, first, second);
        } else {
          if (is_inside(a, first_b + 8 * j)) add(sum, first);
          if (is_inside(a, first_b + 8 * j + 1)) add(sum + along_b, second);
        }
      }
    }
    __syncwarp();
  }
};
