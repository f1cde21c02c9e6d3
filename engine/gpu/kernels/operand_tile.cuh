// One operand's tile, ROWS by TILE_K, on its way from global memory through shared memory to registers.
//
// It keeps the operand's own orientation: a line is a row of it, or under TRANSPOSED one k of all the rows.
// Lines are cut into panels of eight 16-byte chunks, and a chunk's place within its panel is XORed with its line.
// Eight chunks of one line (a copy) and one chunk of eight lines (ldmatrix) then both cover all 32 banks.
// ALIGNED: every line starts on 16 bytes and is a whole number of chunks long.
#pragma once
#include "ptx.cuh"

constexpr int TILE_K = 64;

template <int ROWS, bool TRANSPOSED, bool ALIGNED>
class OperandTile {
  static_assert(ROWS % 64 == 0, "a transposed tile is made of whole panels");
  static constexpr int kLines = TRANSPOSED ? TILE_K : ROWS;
  static constexpr int kPanels = TRANSPOSED ? ROWS / 64 : 1;
  static constexpr int kLinesPerPass = THREADS / 8;
  static constexpr int kPassesPerPanel = kLines / kLinesPerPass;
  static_assert(kLines % kLinesPerPass == 0 && kLinesPerPass % 8 == 0);

  const T* source;  // this thread's first chunk of the next tile
  int ld;
  int lines_left, elements_left;  // from that chunk to the operand's edges

  __device__ static u32 place(int line, int chunk) {
    return (chunk / 8 * kLines + line) * 128 + ((chunk ^ line) & 7) * 16;
  }

 public:
  static constexpr int kBytes = ROWS * TILE_K * sizeof(T);

  __device__ OperandTile(const T* matrix, int ld, int first_row, int rows, int k) : ld(ld) {
    const int line = (TRANSPOSED ? 0 : first_row) + threadIdx.x / 8;
    const int element = (TRANSPOSED ? first_row : 0) + threadIdx.x % 8 * VEC;
    source = matrix + i64(line) * ld + element;
    lines_left = (TRANSPOSED ? k : rows) - line;
    elements_left = (TRANSPOSED ? rows : k) - element;
  }

  // Starts one of `parts` shares of the next tile's copy. Whatever lies beyond the operand's edges becomes zero.
  __device__ void fetch(u32 stage, int part, int parts, bool active) const {
    const u32 own_place = stage + place(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int pass = part; pass < kPanels * kPassesPerPanel; pass += parts) {
      const int panel = pass / kPassesPerPanel, line = pass % kPassesPerPanel * kLinesPerPass;
      const auto valid = [&](int j) { return line < lines_left && panel * 64 + j < elements_left; };
      const T* chunk = source + i64(line) * ld + panel * 64;
      const u32 target = own_place + place(line, panel * 8);
      if constexpr (ALIGNED) {
        copy_async(target, chunk, valid(0), active);
      } else if (active) {  // cp.async needs aligned addresses, so these go through registers
        T elements[VEC];
#pragma unroll
        for (int j = 0; j < VEC; ++j) elements[j] = valid(j) ? chunk[j] : T{};
        store_shared(target, Vector::join(elements));
      }
    }
  }

  __device__ void advance() {
    source += TRANSPOSED ? i64(TILE_K) * ld : TILE_K;
    (TRANSPOSED ? lines_left : elements_left) -= TILE_K;
  }

  // A 16x16 block as four 8x8 matrices. mma wants X's ordered by rows first, and W's by k first.
  template <bool ROWS_FIRST>
  __device__ static void load_block(u32 (&block)[4], u32 stage, int first_row, int first_k) {
    const int matrix = threadIdx.x % 32 / 8, line = threadIdx.x % 8;
    const int row = first_row + 8 * (ROWS_FIRST ? matrix % 2 : matrix / 2);
    const int k = first_k + 8 * (ROWS_FIRST ? matrix / 2 : matrix % 2);
    load_matrices<TRANSPOSED>(block, stage + (TRANSPOSED ? place(k + line, row / 8) : place(row + line, k / 8)));
  }
};
