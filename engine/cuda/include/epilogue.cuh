// A GEMM's epilogue is the same whether it is fused into hgemm or runs as a pointwise kernel.
// BIAS, ACTIVATION and RESIDUAL choose it. The caller adds the bias, since where it lies differs between them.
#pragma once
#include "element.cuh"

enum class Activation { none, relu, gelu, gelu_tanh, silu, tanh, swiglu, geglu, geglu_tanh, reglu, swiglu_clamped };
enum class Residual { none, before, after };  // the activation

constexpr Activation kActivation = Activation::ACTIVATION;
constexpr Residual kResidual = Residual::RESIDUAL;
constexpr bool kGated = kActivation >= Activation::swiglu;

// Returns the normal distribution's mass beyond `a`, through a minimax fit of its logarithm. GELU is then within 6e-7
// of the erf form, far below a 16-bit rounding, for a third of erff's work.
__device__ inline float normal_tail(float a) {
  const float high_terms = -0.0522207995f + a * (0.00722959718f - a * 0.00049250271f);
  return fast_exp2(-1.00000328f + a * (-1.15101807f + a * (-0.459526375f + a * high_terms)));
}

__device__ inline float gelu(float x) {
  if constexpr (same_type<T, float>) return 0.5f * x * (1.0f + erff(x * 0.70710678f));
  const float a = fabsf(x);
  return fmaf(-a, normal_tail(a), fmaxf(x, 0.0f));
}

__device__ inline float silu(float x) { return x * fast_reciprocal(1.0f + fast_exp2(-kLog2e * x)); }

__device__ inline float relu(float x) { return x < 0.0f ? 0.0f : x; }  // fmaxf would hide a NaN

// (1 + tanh u) / 2 is the sigmoid of 2u. The tanh instruction is only good to 11 bits.
__device__ inline float gelu_tanh(float x) {
  constexpr float scale = -2.0f * 0.7978845608f * kLog2e;
  return x * fast_reciprocal(1.0f + fast_exp2(x * fmaf(x * x, scale * 0.044715f, scale)));
}

// A gate joins two values, so the caller applies it, and `activate` then has nothing left to do.
__device__ inline float activate_gate(float gate) {
  if constexpr (kActivation == Activation::geglu) return gelu(gate);
  if constexpr (kActivation == Activation::geglu_tanh) return gelu_tanh(gate);
  if constexpr (kActivation == Activation::reglu) return relu(gate);
  if constexpr (kActivation == Activation::swiglu_clamped) {
    gate = gate > 7.0f ? 7.0f : gate;
    return gate * fast_reciprocal(1.0f + fast_exp2(-1.702f * kLog2e * gate));
  }
  return silu(gate);
}

__device__ inline float scale_up(float activated, float up) {
  if constexpr (kActivation == Activation::swiglu_clamped) up = (up > 7.0f ? 7.0f : up < -7.0f ? -7.0f : up) + 1.0f;
  return activated * up;
}

__device__ inline float gated(float gate, float up) { return scale_up(activate_gate(gate), up); }

__device__ inline float activate(float x) {
  if constexpr (kActivation == Activation::relu) return relu(x);
  if constexpr (kActivation == Activation::gelu) return gelu(x);
  if constexpr (kActivation == Activation::gelu_tanh) return gelu_tanh(x);
  if constexpr (kActivation == Activation::silu) return silu(x);
  if constexpr (kActivation == Activation::tanh) return tanhf(x);
  return x;
}

__device__ inline float finish(float biased, float residual) {
  if constexpr (kResidual == Residual::before) return activate(biased + residual);
  if constexpr (kResidual == Residual::after) return activate(biased) + residual;
  return activate(biased);
}
