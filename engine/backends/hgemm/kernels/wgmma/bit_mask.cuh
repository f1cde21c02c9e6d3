// A ReLU's mask has a bit for each element of Y, with the first of eight columns in a byte's lowest bit.
//
// Four neighbouring lanes hold 16 columns of two rows, which make four bytes. Each lane moves one of those, and they
// meet in a word. Y's rows must be A's, so a SWAPPED tile has no mask.
#pragma once
#include "wgmma/staging.cuh"

struct BitMask {
  static constexpr int kGroups = kPieceB / 16;
  unsigned char* bytes;

  // Returns the place, in this lane's word for 16 columns, of the bit for element `e` of the `j`-th eight.
  __device__ static constexpr int place(int j, int e) { return 8 * (2 * j + e / 2) + e % 2; }

  __device__ void read(u32 (&bits)[kGroups], const Strided& matrix, Box box) const {
    for_each_byte(matrix, box, [&](int i, unsigned char* byte, bool inside) { bits[i] = inside ? *byte : 0; });
#pragma unroll
    for (int group = 0; group < kGroups; ++group) bits[group] = joined(bits[group] << 8 * quarter()) >> 2 * quarter();
  }

  __device__ void write(const u32 (&bits)[kGroups], const Strided& matrix, Box box) const {
    for_each_byte(matrix, box, [&](int group, unsigned char* byte, bool inside) {
      const u32 word = joined(bits[group] << 2 * quarter());
      if (inside) *byte = word >> 8 * quarter();
    });
  }

 private:
  __device__ static int quarter() { return threadIdx.x % 4; }

  __device__ static u32 joined(u32 word) {
    word |= __shfl_xor_sync(~0u, word, 1);
    return word | __shfl_xor_sync(~0u, word, 2);
  }

  template <class Move>
  __device__ void for_each_byte(const Strided& matrix, Box box, Move move) const {
    const int row = box.line + threadIdx.x % 32 / 4 + quarter() % 2 * 8, col = box.element + quarter() / 2 * 8;
    unsigned char* first = bytes + ((box.batch * matrix.batch_stride + i64(row) * matrix.ld + col) >> 3);
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      move(group, first + 2 * group, row < matrix.rows && col + 16 * group < matrix.cols);
  }
};
