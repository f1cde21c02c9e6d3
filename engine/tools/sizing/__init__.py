"""`gemmscope size` finds the cheapest way to serve a model within limits on its latency."""
