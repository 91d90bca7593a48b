"""JIT-compiled deep-learning operators for NumPy."""
