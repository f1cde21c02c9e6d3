"""A workload as a real computation: ops over named tensors."""
