"""The parts of the error pass that only a recorded PyTorch program needs."""
