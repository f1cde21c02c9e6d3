# GPT-2 small: twelve pre-norm causal blocks and the language-model head.
kind: transformer
name: gpt2
dtype: fp16
batch: 4
seq_len: 1024
layers: 12
hidden: 768
heads: 12
ffn: 3072
activation: gelu_tanh
causal: true
norm_position: pre
task_head: lm
vocab: 50257   # odd, so the head's rows are misaligned; try --set vocab=50304
logits: all    # every token's, as in training or scoring
