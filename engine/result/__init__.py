"""The result file: its schema, and how a run's figures are put into it."""
