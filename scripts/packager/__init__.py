"""What scripts/package does (docs/install.md)."""
