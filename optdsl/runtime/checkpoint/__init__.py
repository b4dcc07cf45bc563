"""Saving and loading state dicts. docs/checkpoints.md describes the format."""
