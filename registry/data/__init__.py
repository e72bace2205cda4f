"""Users' rows: read from tables, cleaned and dated, kept in private, and known for each version."""
