"""Each chart is a function from a table of the engine's to a figure. An unknown value is marked, not drawn."""
