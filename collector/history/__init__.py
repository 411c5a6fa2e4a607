"""Past steps: journal files for each while it runs, then a SQLite database for each user (docs/storage.md)."""
