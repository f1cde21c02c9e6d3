// Builds a tensor from strided parts of others. Each thread asks every part whether it covers that thread's run of the
// output, so parts may overlap or leave gaps, and nothing is written twice. RoPE is undone on the way.
#include "pdl.cuh"
#include "run.cuh"

using Index = INDEX;

struct Axis {
  i64 size, stride, source_stride;
  int is_position;
};

// The parts are compile-time constants, in PARTS, so that no index needs a real division.
struct Part {
  int axes;
  i64 width, offset, source_offset;
  i64 copies, copy_stride;  // the source is summed along one axis
  int first_rotated, pairs;
  Axis axis[4];
};
constexpr Part kParts[] = {PARTS};
constexpr int kCount = sizeof(kParts) / sizeof(Part);

struct Sources { const T* of[kCount]; };

template <int PART, int AXIS = 0>
__device__ inline bool locate(Index& rest, i64& source_index, Index& position) {
  if constexpr (AXIS == kParts[PART].axes) {
    constexpr Index width = kParts[PART].width;
    return rest < width;
  } else {
    constexpr Axis axis = kParts[PART].axis[AXIS];
    const Index place = rest / Index(axis.stride);
    rest -= place * Index(axis.stride);
    source_index += place * axis.source_stride;
    if (axis.is_position) position = place;
    return place < Index(axis.size) && locate<PART, AXIS + 1>(rest, source_index, position);
  }
}

template <int PART = 0>
__device__ inline void add_parts(float (&sums)[RUN], const Sources& sources, const T* angles, Index index) {
  constexpr i64 kOffset = kParts[PART].offset, kCopies = kParts[PART].copies, kCopyStride = kParts[PART].copy_stride;
  constexpr i64 kSourceOffset = kParts[PART].source_offset;
  constexpr int kFirst = kParts[PART].first_rotated, kPairs = kParts[PART].pairs;
  Index col = index - Index(kOffset), position = 0;
  i64 source_index = kSourceOffset;
  if (i64(index) >= kOffset && locate<PART>(col, source_index, position)) {
    const T* source = sources.of[PART] + source_index + col;
    const int turned = int(col) - kFirst;
    const bool is_turned = turned >= 0 && turned < 2 * kPairs, is_first = turned < kPairs;
    float cosines[RUN], sines[RUN];
    if (is_turned) {
      const T* pair = angles + i64(position) * 2 * kPairs + (is_first ? turned : turned - kPairs);
      load_run(cosines, pair), load_run(sines, pair + kPairs);
    }
#pragma unroll 4
    for (i64 copy = 0; copy < kCopies; ++copy, source += kCopyStride) {
      float values[RUN], partners[RUN];
      load_run(values, source);
      if (is_turned) load_run(partners, is_first ? source + kPairs : source - kPairs);
#pragma unroll
      for (int j = 0; j < RUN; ++j)
        sums[j] += is_turned ? fmaf(is_first ? partners[j] : -partners[j], sines[j], values[j] * cosines[j]) : values[j];
    }
  }
  if constexpr (PART + 1 < kCount) add_parts<PART + 1>(sums, sources, angles, index);
}

extern "C" __global__ void __launch_bounds__(THREADS) gemmscope_scatter(Sources sources, const T* angles, T* y) {
  const Index index = (Index(blockIdx.x) * THREADS + threadIdx.x) * RUN;
  follow_earlier_kernels();
  if (index >= Index(SIZE)) return;

  float sums[RUN] = {};
  add_parts(sums, sources, angles, index);
  store_run(y + index, sums);
}
