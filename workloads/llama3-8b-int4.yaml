# Llama 3 8B with 4-bit weights, generating one token of one sequence.
kind: transformer
name: llama3-8b-int4
dtype: int4
group_size: 128
mode: decode
batch: 1
seq_len: 2048   # the tokens already in the cache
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
