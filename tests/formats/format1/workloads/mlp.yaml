kind: mlp
name: mlp
batch: 256
widths: [1024, 4096, 1024]
activation: gelu
step_dtypes: {layer0.linear: fp8}
