kind: transformer
name: decoder
mode: decode
batch: 4
seq_len: 31
tensor_parallel: 2
layers: 1
hidden: 64
heads: 4
kv_heads: 2
causal: true
rope: {theta: 500000, scaling: llama3, factor: 8}
norm: rms
norm_position: pre
norm_eps: 1.0e-6
bias: false
activation: silu
gated: true
experts: {count: 4, top_k: 2, ffn: 32}
task_head: lm
vocab: 100
tied_head: false
notes: [A note that every result repeats.]
