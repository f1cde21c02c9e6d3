# ViT-B/16: twelve pre-norm encoder blocks over an image's patches.
kind: transformer
name: vit
dtype: fp16
batch: 32
patches: {image: 224, size: 16}   # 196 patches and a class token: 197 tokens, so attention is misaligned
layers: 12
hidden: 768
heads: 12
ffn: 3072
activation: gelu
norm_position: pre
norm_eps: 1e-12
task_head: classifier
classes: 1000
