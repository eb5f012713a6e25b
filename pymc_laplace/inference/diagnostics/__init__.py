"""Measure the error of an approximation or of its draws."""
