"""The checks of a deployment, for `jobacct doctor` (docs/health.md)."""
