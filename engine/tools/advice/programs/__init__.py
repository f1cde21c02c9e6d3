"""This package advises on a recorded PyTorch program. Each change names the modules to make it in."""
