"""These ops are PyTorch's own, as a recorded program calls them. Each file describes one family of its kernels."""
