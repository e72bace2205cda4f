"""Which vector is current for which period: in MLflow, or in a pushed index."""
