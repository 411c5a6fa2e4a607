"""The hub: one process that keeps a cluster's records in DuckDB, and answers for them."""
