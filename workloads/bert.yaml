# BERT-base: twelve post-norm encoder blocks.
kind: transformer
name: bert
dtype: fp16
batch: 8
seq_len: 512
layers: 12
hidden: 768
heads: 12
ffn: 3072
activation: gelu   # the erf form; cuBLASLt can fuse only the tanh one
norm_eps: 1e-12
task_head: none
