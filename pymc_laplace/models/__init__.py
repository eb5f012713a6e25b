"""Design matrices, and the builders that turn them into plain PyMC models."""
