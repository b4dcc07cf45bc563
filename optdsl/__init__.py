"""A compiler for PyTorch optimizers."""

__version__ = "0.2.0"
