"""Compiles, caches and calls the C kernels."""
