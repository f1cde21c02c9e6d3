# Mixtral 8x7B reading a prompt. Its 93 GB of weights are more than an H100 holds; try --set tensor_parallel=2.
kind: transformer
name: mixtral-8x7b
dtype: bf16
mode: prefill
batch: 1
seq_len: 2048
layers: 32
hidden: 4096
heads: 32
kv_heads: 8
causal: true
rope: {theta: 1000000}
ffn: 14336
activation: silu
gated: true
experts: {count: 8, top_k: 2}   # routing is balanced, so each expert gets 512 of the rows
norm: rms
norm_position: pre
bias: false
task_head: lm
vocab: 32000
tied_head: false
