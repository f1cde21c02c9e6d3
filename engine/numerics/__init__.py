"""Error against float64: seeded data, the check of a kernel's output, and the pass through a model."""
