"""From a graph to the launches that a backend makes for it. Nothing here needs a GPU."""
