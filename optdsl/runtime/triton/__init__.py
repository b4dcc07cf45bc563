"""Launches the Triton kernels."""
