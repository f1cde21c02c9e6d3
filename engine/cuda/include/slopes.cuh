// The backward pass of the ACTIVATION of `epilogue.cuh`, whether it is fused into hgemm or runs as a pointwise kernel.
#pragma once
#include "epilogue.cuh"

// Returns the slope of x * sigmoid(u), given u in units of log 2, and x times u's own slope.
__device__ inline float sigmoid_slope(float exponent, float x_times_slope) {
  const float sigmoid = fast_reciprocal(1.0f + fast_exp2(-exponent));
  return fmaf(sigmoid * (1.0f - sigmoid), x_times_slope, sigmoid);
}

__device__ inline float gelu_slope(float x) {
  const float density = 0.3989422804f * fast_exp2(-0.5f * kLog2e * x * x);
  if constexpr (same_type<T, float>) return fmaf(x, density, 0.5f * (1.0f + erff(x * 0.70710678f)));
  const float tail = normal_tail(fabsf(x));
  return fmaf(x, density, x < 0.0f ? tail : 1.0f - tail);
}

__device__ inline float gelu_tanh_slope(float x) {
  constexpr float scale = 2.0f * 0.7978845608f, cube = scale * 0.044715f;
  return sigmoid_slope(x * fmaf(x * x, kLog2e * cube, kLog2e * scale), x * fmaf(x * x, 3.0f * cube, scale));
}

// Returns the slope of the activation, or of a gate's function.
__device__ inline float slope(float x) {
  using A = Activation;
  if constexpr (kActivation == A::relu || kActivation == A::reglu) return x > 0.0f ? 1.0f : 0.0f;
  if constexpr (kActivation == A::gelu || kActivation == A::geglu) return gelu_slope(x);
  if constexpr (kActivation == A::gelu_tanh || kActivation == A::geglu_tanh) return gelu_tanh_slope(x);
  if constexpr (kActivation == A::tanh) return fmaf(-tanhf(x), tanhf(x), 1.0f);
  if constexpr (kActivation == A::swiglu_clamped) return x > 7.0f ? 0.0f : sigmoid_slope(1.702f * kLog2e * x, 1.702f * x);
  return sigmoid_slope(kLog2e * x, x);
}

// Replaces a gate and what it scales with their gradients.
__device__ inline void gate_grads(float grad, float& gate, float& up) {
  const bool is_clamped = kActivation == Activation::swiglu_clamped && fabsf(up) > 7.0f;
  const float by_up = is_clamped ? 0.0f : grad * activate_gate(gate);
  gate = scale_up(grad * slope(gate), up);
  up = by_up;
}
