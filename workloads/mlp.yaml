# Four fully connected layers, with a ReLU after each but the last.
kind: mlp
name: mlp
dtype: fp16
batch: 2048
widths: [1024, 4096, 4096, 4096, 1024]   # the input's width, then each layer's
activation: relu
