"""Factors of precision matrices."""
