# Llama 3 8B reading a prompt: it fills the KV cache and computes the last token's logits.
kind: transformer
name: llama3-8b-prefill
dtype: bf16
mode: prefill
batch: 1
seq_len: 2048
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
