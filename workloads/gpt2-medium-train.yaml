# One training step of GPT-2 medium: forward, loss, backward and AdamW, all in bf16.
kind: transformer
name: gpt2-medium-train
mode: train
dtype: bf16
master_weights: false   # true keeps fp32 weights and states too; try --set recompute=full
batch: 8
seq_len: 1024
layers: 24
hidden: 1024
heads: 16
activation: gelu_tanh
causal: true
norm_position: pre
task_head: lm
vocab: 50257
extra_parameters: 1048576   # the table of positions
