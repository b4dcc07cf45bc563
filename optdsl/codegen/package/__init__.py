"""The Python package around the kernels: classes, and what the runtime needs to know of each Plan."""
