"""Keep a series alive as its rows arrive and its labels change: `train`, `update` and `relabel`."""
