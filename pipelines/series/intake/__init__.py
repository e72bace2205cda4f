"""From a table to batches: what is new, its scores on arrival, and whether it can be trusted."""
