"""What changes or checks a registry: add, push and pull, verify, collect and inspect."""
