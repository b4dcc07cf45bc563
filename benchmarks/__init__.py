"""Benchmarks. Run each as a module, such as `python -m benchmarks.speed`, on a quiet machine."""
