"""Benchmarks: `python -m tests.benchmarks --help`. A suite's docstring is its published method."""
