name: described
gpu: NVIDIA A10
capability: 8.6
sms: 72
clock_mhz: 1695
memory_gib: 22.5
bandwidth_gbs: 600
l2_mib: 6
power_w: 150
peak_tflops: {fp32: 31.2, tf32: 62.5, fp16: 125, bf16: 125}
