kind: gemm
name: pointers
dtype: bf16
gemms:
  - {name: heads, m: 64, n: 32, k: 16, batch: 6, pointer_array: true}
