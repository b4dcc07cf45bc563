"""A compiler for PyTorch optimizers."""
