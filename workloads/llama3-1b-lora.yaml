# One step of fine-tuning Llama 3.2 1B with LoRA. --set lora=none trains all of its weights.
kind: transformer
name: llama3-1b-lora
mode: train
dtype: bf16
lora: {rank: 16}   # on every linear layer of the blocks; or add targets: [attn.qkv, attn.out]
batch: 4
seq_len: 2048
layers: 16
hidden: 2048
heads: 32
kv_heads: 8
causal: true
rope: {theta: 500000}
ffn: 8192
activation: silu
gated: true
norm: rms
norm_position: pre
bias: false
task_head: lm
vocab: 128256
