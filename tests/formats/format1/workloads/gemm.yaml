kind: gemm
name: gemm
dtype: fp16
gemms:
  - {name: head, m: 32, n: 101, k: 64, count: 3}
  - {m: 16, n: 16, k: 8, batch: 6, trans_w: true, dtype: bf16}
  - {m: 32, n: 128, k: 64, bias: true, activation: gelu_tanh, residual: true}
