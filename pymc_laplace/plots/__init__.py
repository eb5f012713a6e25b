"""Plots of fits and of what they predict. Matplotlib is imported only when one is drawn."""
