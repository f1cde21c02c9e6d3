# ResNet-50 v1.5, whose 3x3 convolutions carry the stride. NHWC, with batch norm folded.
kind: conv
name: resnet50
dtype: fp16
batch: 32
image: 224
channels: 3
layers:
  - {type: conv, out_channels: 64, kernel: 7, stride: 2, padding: 3}
  - {type: max_pool, kernel: 3, stride: 2, padding: 1}
  - {type: bottleneck, width: 64, out_channels: 256, repeat: 3}
  - {type: bottleneck, width: 128, out_channels: 512, repeat: 4, stride: 2}
  - {type: bottleneck, width: 256, out_channels: 1024, repeat: 6, stride: 2}
  - {type: bottleneck, width: 512, out_channels: 2048, repeat: 3, stride: 2}
task_head: classifier
classes: 1000
