# Independent GEMMs: Y[m,n] = X[m,k] W[n,k]^T, `batch` times.
kind: gemm
name: gemm
dtype: fp16
gemms:
  - {name: square, m: 4096, n: 4096, k: 4096}
  - {name: lm_head, m: 4096, n: 50257, k: 768}          # misaligned
  - {name: lm_head_padded, m: 4096, n: 50304, k: 768}
  - {name: attention_scores, m: 512, n: 512, k: 64, batch: 96}
  - {name: mlp_up, m: 4096, n: 3072, k: 768, bias: true, activation: gelu_tanh}
  - {name: gated_skip, m: 4096, n: 4096, k: 1024, bias: true, activation: silu, residual: true}
  - {name: decode, m: 16, n: 4096, k: 4096}             # bound by reading the weights
