"""The study file: its schemas, loading and validation."""
