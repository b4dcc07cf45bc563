"""The optimizers, wrappers and schedulers that users import."""
