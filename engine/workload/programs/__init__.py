"""A program is the ATen calls of one forward pass of a PyTorch module. Only recording one needs PyTorch."""
