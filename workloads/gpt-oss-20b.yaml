# gpt-oss-20b reading one prompt. Its experts are in MXFP4, and its attention has sinks.
kind: transformer
name: gpt-oss-20b
dtype: mxfp4
quantisation: {dtype: mxfp4, unquantised: ["*.attn.*"]}
mode: prefill
seq_len: 2048
layers: 24
hidden: 2880
heads: 64
kv_heads: 8
head_dim: 64
causal: true
window: 128
window_pattern: [true, false]   # every other layer sees the whole prompt
sinks: true
rope: {theta: 150000, scaling: yarn, factor: 32, trained_length: 4096, fast_turns: 32, whole_pairs: false,
       amplitude: 1.3466}
ffn: 2880
activation: silu_clamped
gated: true
experts: {count: 32, top_k: 4, router_bias: true}
norm: rms
norm_position: pre
task_head: lm
vocab: 201088
tied_head: false
head_bias: false
