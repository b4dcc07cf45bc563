"""A compiler for PyTorch optimizers."""

__version__ = "0.1.0"
