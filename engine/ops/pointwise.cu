// Applies any combination of a bias, an activation and a residual to a flat tensor. `y` may be `x`. Under RAGGED the
// bias's length is not a whole number of vectors, so a vector can straddle two rows. For a backward pass, `aux`
// gets the activation's input under KEEPS_INPUT, or under MASKS a bit for each element that is positive.
#include "pdl.cuh"
#include "epilogue.cuh"

__device__ inline void add_bias(float (&values)[VEC], const T* bias, u32 column, u32 cols) {
  float terms[VEC];
  if constexpr (RAGGED) {
#pragma unroll
    for (int j = 0; j < VEC; ++j) {
      terms[j] = to_float(bias[column]);
      column = column + 1 == cols ? 0 : column + 1;
    }
  } else {
    Vector::load(bias + column).unpack(terms);
  }
#pragma unroll
  for (int j = 0; j < VEC; ++j) values[j] += terms[j];
}

__device__ inline void store_within(T* y, const float (&values)[VEC], i64 index, i64 size) {
  if (index + VEC <= size) return Vector::pack(values).store(y + index);
#pragma unroll
  for (int j = 0; j < VEC; ++j)
    if (index + j < size) round_into(y[index + j], values[j]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemmscope_pointwise(const T* x, const T* __restrict__ bias, const T* residual, T* y, T* aux, i64 size, int cols) {
  const i64 first = (i64(blockIdx.x) * PER_THREAD * THREADS + threadIdx.x) * VEC;
  follow_earlier_kernels();

  // The last vector may reach past the tensor, but not past its allocation, which is a multiple of 16 bytes.
  Vector inputs[PER_THREAD], skipped[PER_THREAD] = {};
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const i64 index = first + i * THREADS * VEC;
    if (index >= size) break;
    inputs[i] = Vector::load(x + index);
    if constexpr (kResidual != Residual::none) skipped[i] = Vector::load(residual + index);
  }

#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const i64 index = first + i * THREADS * VEC;
    if (index >= size) break;
    float values[VEC], terms[VEC];
    inputs[i].unpack(values);
    skipped[i].unpack(terms);
    if constexpr (BIAS) add_bias(values, bias, index >> 32 ? u32(index % cols) : u32(index) % u32(cols), cols);
    float before[VEC];
    u32 bits = 0;
#pragma unroll
    for (int j = 0; j < VEC; ++j) {
      before[j] = kResidual == Residual::before ? values[j] + terms[j] : values[j];
      bits |= u32(before[j] > 0.0f) << j;
      values[j] = finish(values[j], terms[j]);
    }
    if constexpr (KEEPS_INPUT) store_within(aux, before, index, size);
    if constexpr (MASKS) reinterpret_cast<unsigned char*>(aux)[index / 8] = bits;
    store_within(y, values, index, size);
  }
}
