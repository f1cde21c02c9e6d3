kind: conv
name: conv
batch: 2
image: [16, 16]
channels: 3
layers:
  - {out_channels: 8, kernel: 3, padding: 1}
  - {type: max_pool, kernel: 2, stride: 2}
  - {type: basic, out_channels: 8}
  - {type: bottleneck, width: 4, out_channels: 8}
task_head: classifier
classes: 10
