"""Reading and validating workload files."""
