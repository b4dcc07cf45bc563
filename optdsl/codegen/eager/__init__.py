"""The eager back end: plain torch operations."""
