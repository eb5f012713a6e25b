"""Evaluate PyTensor graphs on batches, with NumPy."""
