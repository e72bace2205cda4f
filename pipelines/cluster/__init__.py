"""The pipeline's heavy work as Ray tasks. Inputs and results travel through a store, never through a shared disk."""
