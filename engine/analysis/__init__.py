"""What the terminal and the dashboard show of a result, as plain values and tables."""
