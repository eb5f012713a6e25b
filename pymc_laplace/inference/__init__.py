"""Modes, approximations and corrections. Knows NumPy, SciPy and a `Target`, never a model."""
