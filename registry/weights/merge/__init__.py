"""Weighted sums of vectors out: as a folder, an adapter, a delta, or in a loaded model."""
