# Llama 3 8B generating: one new token for each of 16 sequences, against their KV caches.
kind: transformer
name: llama3-8b-decode
dtype: bf16
mode: decode
batch: 16
seq_len: 2048   # the tokens already in each cache
layers: 32
hidden: 4096
heads: 32
kv_heads: 8   # four query heads share each key and value
causal: true
rope: {theta: 500000}
ffn: 14336
activation: silu
gated: true
norm: rms
norm_position: pre
bias: false
task_head: lm
vocab: 128256
tied_head: false
