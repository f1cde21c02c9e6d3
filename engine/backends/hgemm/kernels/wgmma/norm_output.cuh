// This epilogue adds the residual, and then takes a layer norm (CENTRED) or an RMS norm of each whole row. Under
// KEEPS_SUM it stores the sum too.
//
// A row lies in PEERS tiles, which must run at the same time. Their warps send each other the statistics of their
// parts through scratch memory, and keep their sums in registers meanwhile.
#pragma once
#include "wgmma/output.cuh"
#include "wgmma/signal.cuh"

static_assert(!SWAPPED && !GROUPS && SPLITS == 1 && ALIGNED_Y && kResidual != Residual::none && kActivation == Activation::none);

struct NormArguments {
  const T *gain, *shift;
  uint4* mailboxes;
  float eps;
};

// These are the mean of a tile's part of a row, and its sum of squares about that mean. An RMS norm's mean is zero.
struct Moments { float mean, squares; };

// Each pair of a sender and a reader has its own mailbox for a row. A full one ends in the mark.
class Mailbox {
  uint4* address;

 public:
  __device__ Mailbox(uint4* all, int row, int reader, int sender)
      : address(all + ((i64(row / 8) * PEERS + reader) * PEERS + sender) * 8 + row % 8) {}

  __device__ void send(Moments moments) const {
    asm volatile("{ .reg .b64 low; .reg .b128 both; mov.b64 low, {%1, %2}; mov.b128 both, {low, %3};"
                 "st.relaxed.gpu.global.b128 [%0], both; }" ::"l"(address), "f"(moments.mean), "f"(moments.squares), "l"(kMark));
  }

  __device__ bool read(Moments& moments) const {
    u64 mark;
    asm volatile("{ .reg .b64 low; .reg .b128 both; ld.relaxed.gpu.global.b128 both, [%3];"
                 "mov.b128 {low, %2}, both; mov.b64 {%0, %1}, low; }"
                 : "=f"(moments.mean), "=f"(moments.squares), "=l"(mark) : "l"(address));
    return mark == kMark;
  }

  __device__ void empty() const { asm volatile("st.global.v4.b32 [%0], {0, 0, 0, 0};" ::"l"(address)); }
};

// Holds a lane's share of a tile's gain or shift.
class TileWeight {
  u32 pairs[ceil_div(TILE_B, 64)];

 public:
  __device__ TileWeight(const T* first) {
#pragma unroll
    for (int i = 0; i < ceil_div(TILE_B, 64); ++i)
      pairs[i] = reinterpret_cast<const u32*>(first)[min(32 * i + int(threadIdx.x % 32), TILE_B / 2 - 1)];
  }

  __device__ void get(float (&pair)[2], int j) const {
    unpack_word<T>(__shfl_sync(~0u, pairs[j / 8], j % 8 * 4 + threadIdx.x % 4), pair);
  }
};

class NormOutput : public WarpOutput {
  static_assert(SLOTS == kPieces && TILE_B % kPieceB == 0, "each piece has a slot of its own, and none overlaps");
  static constexpr int kRows = 2 * kBlocks, kSenders = ceil_div(PEERS, 4);  // of each lane; four lanes share a row
  const TensorMap& map_sum;
  NormArguments norm;

  __device__ static float over_quad(float value) {
    value += __shfl_xor_sync(~0u, value, 1);
    return value + __shfl_xor_sync(~0u, value, 2);
  }

  template <class Term>
  __device__ static float along_row(const Sums& sums, int row, Term term) {
    float totals[2] = {};
#pragma unroll
    for (int j = 0; j < TILE_B / 8; ++j)
#pragma unroll
      for (int e = 0; e < 2; ++e) totals[e] += term(sums[row / 2][j][row % 2 * 2 + e]);
    return over_quad(totals[0] + totals[1]);
  }

  __device__ static int row_in_y(Corner corner, int row) { return corner.a + row / 2 * 64 + row % 2 * 8 + threadIdx.x % 32 / 4; }
  __device__ static int peer(int i) { return 4 * i + threadIdx.x % 4; }
  __device__ static bool has_peer(int i) { return PEERS % 4 == 0 || peer(i) < PEERS; }

  __device__ void add_residual(Sums& sums, const TileBias& bias) {
    landed.wait(parity), parity ^= 1;
#pragma unroll
    for (int index = 0; index < kPieces; ++index)
#pragma unroll
      for (int group = 0; group < kPieceB / 16; ++group) {
        u32 words[4];
        piece(index).read(group, words);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int block = index / kPiecesAcross, j = index % kPiecesAcross * kPieceB / 8 + 2 * group + half;
          float values[4], skipped[4];
          scale_and_bias(values, sums, target, bias, 0, block, j);
          unpack_word<T>(words[2 * half], skipped), unpack_word<T>(words[2 * half + 1], skipped + 2);
#pragma unroll
          for (int e = 0; e < 4; ++e) sums[block][j][e] = values[e] + skipped[e];
        }
      }
  }

  __device__ void send_moments(const Sums& sums, Corner corner) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float mean = CENTRED ? along_row(sums, row, [](float v) { return v; }) / TILE_B : 0.0f;
      const float squares = along_row(sums, row, [&](float v) { return (v - mean) * (v - mean); });
#pragma unroll
      for (int i = 0; i < kSenders; ++i)
        if (has_peer(i)) Mailbox(norm.mailboxes, row_in_y(corner, row), peer(i), corner.b / TILE_B).send({mean, squares});
    }
  }

  // Every tile adds the same parts in the same order, so all get the same bits.
  __device__ void receive_moments(float (&means)[kRows], float (&scales)[kRows], Corner corner) const {
    const auto mailbox = [&](int row, int i) { return Mailbox(norm.mailboxes, row_in_y(corner, row), corner.b / TILE_B, peer(i)); };
    Moments parts[kRows][kSenders] = {};
    for (bool has_all = false; !has_all; has_all = __all_sync(~0u, has_all)) {
      has_all = true;
#pragma unroll
      for (int row = 0; row < kRows; ++row)
#pragma unroll
        for (int i = 0; i < kSenders; ++i)
          if (has_peer(i)) has_all &= mailbox(row, i).read(parts[row][i]);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float total = 0.0f, squares = 0.0f;
#pragma unroll
      for (int i = 0; i < kSenders; ++i) total += parts[row][i].mean;
      means[row] = CENTRED ? over_quad(total) / PEERS : 0.0f;
#pragma unroll
      for (int i = 0; i < kSenders; ++i)
        if (has_peer(i)) {
          const float apart = CENTRED ? parts[row][i].mean - means[row] : 0.0f;
          squares += parts[row][i].squares + TILE_B * apart * apart;
          mailbox(row, i).empty();
        }
      scales[row] = rsqrtf(over_quad(squares) / (PEERS * TILE_B) + norm.eps);
    }
  }

  // `compute` is given four floats to fill, a block, and an index into its sums.
  template <class Compute>
  __device__ void store_pieces(const TensorMap& map, Corner corner, Compute compute) const {
#pragma unroll
    for (int index = 0; index < kPieces; ++index) {
      wait_for_stores<kPieces - 1>();  // the sum's store from this slot
      __syncwarp();
#pragma unroll
      for (int group = 0; group < kPieceB / 16; ++group) {
        u32 words[4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float values[4];
          compute(values, index / kPiecesAcross, index % kPiecesAcross * kPieceB / 8 + 2 * group + half);
          words[2 * half] = pack_word<T>(values), words[2 * half + 1] = pack_word<T>(values + 2);
        }
        piece(index).write(group, words);
      }
      fence_for_async_reads();
      __syncwarp();
      if (elected()) map.store<STREAMS_Y>(piece(index).address(), piece_box(index, corner));
    }
  }

 public:
  __device__ NormOutput(const WarpOutput& output, const TensorMap& map_sum, NormArguments norm)
      : WarpOutput(output), map_sum(map_sum), norm(norm) {}

  __device__ void store(Sums& sums, const TileBias& bias, Corner corner) {
    const TileWeight gain(norm.gain + corner.b), shift((CENTRED ? norm.shift : norm.gain) + corner.b);
    add_residual(sums, bias);
    send_moments(sums, corner);
    if constexpr (KEEPS_SUM)
      store_pieces(map_sum, corner, [&](float(&values)[4], int block, int j) {
#pragma unroll
        for (int e = 0; e < 4; ++e) values[e] = sums[block][j][e];
      });
    float means[kRows], scales[kRows];
    receive_moments(means, scales, corner);
    store_pieces(map_y, corner, [&](float(&values)[4], int block, int j) {
      float gains[2], shifts[2] = {};
      gain.get(gains, j);
      if constexpr (CENTRED) shift.get(shifts, j);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int row = 2 * block + e / 2;
        values[e] = fmaf(fmaf(sums[block][j][e], scales[row], -means[row] * scales[row]), gains[e % 2], shifts[e % 2]);
      }
    });
  }
};
