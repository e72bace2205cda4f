"""`python -m benchmarks [NAME...]` runs each job beside its peer and prints the ratios."""
